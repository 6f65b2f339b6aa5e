//! The link in a build without MPI.

pub fn join() -> anyhow::Result<()> {
    let launched = super::launched();
    anyhow::ensure!(
        launched == 1,
        "{launched} processes were started, but this build has no MPI; install it with `--features mpi`"
    );
    Ok(())
}

pub fn leave() {}

pub fn abandon(status: i32) -> ! {
    std::process::exit(status)
}

pub fn rank() -> usize {
    0
}

pub fn size() -> usize {
    1
}

pub fn turn() -> usize {
    0
}

pub fn sum(own: &[f32]) -> Vec<f32> {
    own.to_vec()
}

pub fn exchange(own: Vec<u8>) -> Vec<Vec<u8>> {
    vec![own]
}
