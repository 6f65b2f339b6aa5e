mod cli;

/// The system's allocator hands each activation's pages back to the kernel, only to fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    cli::main();
}
