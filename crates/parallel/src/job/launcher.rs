//! Which launcher started this process, if any.

use crate::error::Error;

/// A launcher, and this process's place among those that it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Launcher {
    pub name: &'static str,
    pub rank: usize,
    /// `None` for a launcher that tells only MPI itself.
    pub size: Option<usize>,
}

pub(super) const TORCHRUN: &str = "torchrun";

impl Launcher {
    /// Children inherit a launcher's variables, so the innermost one is looked for first.
    pub(super) fn find(
        variable: impl Fn(&str) -> Option<String>,
        has_terminal: bool,
    ) -> Option<Self> {
        let number = |key| variable(key)?.trim().parse().ok();
        let read = |name, rank, size| {
            Some(Self {
                name,
                rank: number(rank)?,
                size: Some(number(size)?),
            })
        };
        let open_mpi = read(
            "Open MPI's mpirun",
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
        );
        let pmi = read("mpiexec", "PMI_RANK", "PMI_SIZE");
        let without_size = |name, rank| {
            Some(Self {
                name,
                rank: number(rank)?,
                size: None,
            })
        };
        let pals = without_size("PALS's mpiexec", "PALS_RANKID");
        let pmix = without_size("a PMIx launcher", "PMIX_RANK");
        // A batch script has Slurm's other variables without being a step.
        let slurm = read("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
        let torch = read(TORCHRUN, "RANK", "WORLD_SIZE");

        // RANK and WORLD_SIZE alone prove little: scripts copy Slurm's numbers into them, and
        // containers come with a world of one.
        let is_copied = |torch: &Self| {
            slurm.is_some_and(|step| step.rank == torch.rank && step.size == torch.size)
        };
        let surely_torch = torch.filter(|_| variable("TORCHELASTIC_RUN_ID").is_some());
        let probably_torch = torch.filter(|torch| torch.size > Some(1) && !is_copied(torch));

        // A shell from `srun --pty` is a step too, but a program that is typed there is alone. The
        // tasks of a further `srun` inherit the shell's variables, and get PMIx but no terminal.
        let is_shell = variable("SLURM_PTY_PORT").is_some()
            && slurm.is_some_and(|step| step.rank == 0)
            && (has_terminal || pmix.is_none());
        let outermost = slurm.or(pmix).filter(|_| !is_shell);
        surely_torch
            .or(open_mpi)
            .or(pmi)
            .or(pals)
            .or(probably_torch)
            .or(outermost)
    }

    /// Whether the job has other processes, or may have.
    pub(super) fn may_have_others(self) -> bool {
        self.size != Some(1)
    }

    /// The error for processes that this launcher started and that cannot communicate.
    pub(super) fn refusal(self, remedy: &str) -> Error {
        let Self { name, size, .. } = self;
        let size = size.map_or("several".into(), |size| size.to_string());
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
        (
            "PALS_RANKID=3 PMIX_RANK=3".into(),
            Some(("PALS's mpiexec", 3, 0)),
        ),
        ("PMIX_RANK=2".into(), Some(("a PMIx launcher", 2, 0))),
        (
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1".into(),
            None,
        ),
        (
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1 PMIX_RANK=0".into(),
            Some(("srun", 0, 4)),
        ),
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
            Launcher::find(variable, false).map(|found| (
                found.name,
                found.rank,
                found.size.unwrap_or(0)
            )),
            expected,
            "{variables}"
        );
    }
}
