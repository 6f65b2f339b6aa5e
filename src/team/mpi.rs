//! The link between processes, through MPI.

use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, ensure};
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

static UNIVERSE: Mutex<Option<Universe>> = Mutex::new(None);
/// The rank, the size and the turn.
static PLACE: OnceLock<[usize; 3]> = OnceLock::new();

/// The thread that calls this must be the one that then does the work.
pub fn join() -> Result<()> {
    let launched = super::launched();
    if launched > 1 {
        let (universe, _) =
            mpi::initialize_with_threading(mpi::Threading::Funneled).context("MPI has already started")?;
        let world = UNIVERSE.lock().expect("no panic holds it").insert(universe).world();
        ensure!(
            world.size() as usize == launched,
            "{launched} processes were started, but MPI does not connect them; use `srun --mpi=pmix`, or the \
             mpirun of the MPI that this program was built with"
        );
        PLACE.get_or_init(|| {
            [world.rank(), world.size(), world.split_shared(0).rank()].map(|count| count as usize)
        });
    }
    Ok(())
}

pub fn leave() {
    UNIVERSE.lock().expect("no panic holds it").take();
}

/// Ends every process, since the others would wait for this one for ever.
pub fn abandon(status: i32) -> ! {
    if size() > 1 {
        SimpleCommunicator::world().abort(status);
    }
    std::process::exit(status)
}

pub fn rank() -> usize {
    PLACE.get().map_or(0, |place| place[0])
}

pub fn size() -> usize {
    PLACE.get().map_or(1, |place| place[1])
}

/// The rank among the processes of this machine.
pub fn turn() -> usize {
    PLACE.get().map_or(0, |place| place[2])
}

/// The sum of every process's values, place by place.
pub fn sum(own: &[f32]) -> Vec<f32> {
    let mut sums = own.to_vec();
    if size() > 1 {
        SimpleCommunicator::world().all_reduce_into(own, &mut sums[..], SystemOperation::sum());
    }
    sums
}

pub fn exchange(own: Vec<u8>) -> Vec<Vec<u8>> {
    if size() == 1 {
        return vec![own];
    }
    let (world, mut lengths) = (SimpleCommunicator::world(), vec![0; size()]);
    world.all_gather_into(&i32::try_from(own.len()).expect("less than 2 GB"), &mut lengths[..]);
    let starts: Vec<i32> = (0..size()).map(|rank| lengths[..rank].iter().sum()).collect();
    let mut all = vec![0; lengths.iter().sum::<i32>() as usize];
    world.all_gather_varcount_into(&own[..], &mut PartitionMut::new(&mut all[..], &lengths[..], &starts[..]));
    starts
        .iter()
        .zip(lengths)
        .map(|(&start, length)| all[start as usize..][..length as usize].to_vec())
        .collect()
}
