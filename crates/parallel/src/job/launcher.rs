//! Which launcher started this process, if any.

use crate::error::Error;

/// A launcher, and this process's place among those that it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Launcher {
    pub name: &'static str,
    pub rank: usize,
    pub size: usize,
}

pub(super) const TORCHRUN: &str = "torchrun";

impl Launcher {
    /// Children inherit a launcher's variables, so the innermost one is looked for first.
    pub(super) fn find(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let read = |name, rank, size| {
            let number = |key| variable(key)?.trim().parse().ok();
            Some(Self {
                name,
                rank: number(rank)?,
                size: number(size)?,
            })
        };
        let open_mpi = read(
            "Open MPI's mpirun",
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
        );
        let pmi = read("mpiexec", "PMI_RANK", "PMI_SIZE");
        // A batch script has Slurm's other variables without being a step.
        let slurm = read("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
        let torch = read(TORCHRUN, "RANK", "WORLD_SIZE");

        // RANK and WORLD_SIZE alone prove little: scripts copy Slurm's numbers into them, and
        // containers come with a world of one.
        let is_copied = |torch: &Self| {
            slurm.is_some_and(|step| step.rank == torch.rank && step.size == torch.size)
        };
        let surely_torch = torch.filter(|_| variable("TORCHELASTIC_RUN_ID").is_some());
        let probably_torch = torch.filter(|torch| torch.size > 1 && !is_copied(torch));
        surely_torch
            .or(open_mpi)
            .or(pmi)
            .or(probably_torch)
            .or(slurm)
    }

    /// The error for processes that this launcher started and that cannot communicate.
    pub(super) fn refusal(self, remedy: &str) -> Error {
        let Self { name, size, .. } = self;
        Error::Layout(format!(
            "{name} started {size} copies of this program, which cannot reach each other and would each train alone; {remedy}"
        ))
    }
}

#[test]
fn the_innermost_launcher_wins() {
    const STEP: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";
    for (variables, expected) in [
        (String::new(), None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0".into(), None),
        (STEP.into(), Some(("srun", 1, 2))),
        (format!("{STEP} RANK=1 WORLD_SIZE=2"), Some(("srun", 1, 2))),
        (format!("{STEP} RANK=0 WORLD_SIZE=1"), Some(("srun", 1, 2))),
        (
            format!("{STEP} RANK=5 WORLD_SIZE=8"),
            Some((TORCHRUN, 5, 8)),
        ),
        (
            format!("{STEP} RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=a"),
            Some((TORCHRUN, 0, 1)),
        ),
        (
            format!("{STEP} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4"),
            Some(("Open MPI's mpirun", 3, 4)),
        ),
        (
            format!("{STEP} PMI_RANK=2 PMI_SIZE=6"),
            Some(("mpiexec", 2, 6)),
        ),
    ] {
        let variable = |key: &str| {
            variables
                .split(' ')
                .find_map(|pair| Some(pair.strip_prefix(key)?.strip_prefix('=')?.into()))
        };
        assert_eq!(
            Launcher::find(variable).map(|found| (found.name, found.rank, found.size)),
            expected,
            "{variables}"
        );
    }
}
