//! How the emulated host shares this machine with the other tests.

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::Testbed;

impl Testbed {
    /// Gives the emulated CPU a whole core, however many other tests run. The Firecracker tests
    /// take turns on that CPU, so its speed sets the length of `make test`.
    pub fn prioritise_emulator(&self) {
        let allowed = sched_getaffinity(None).unwrap_or_else(|error| panic!("{error}"));
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let cores: Vec<String> = cores.map(|core| core.to_string()).collect();
        let own = &cores[0];
        let others = cores[cores.len().min(2) - 1..].join(",");
        // Linux may share the CPU out among sessions first, and then `renice` is not enough.
        // QEMU's workers come and go, so a thread may have ended since the list was made.
        self.run(&format!(
            "for pid in $(pgrep qemu-system); do
                 [ ! -e /proc/$pid/autogroup ] || echo -15 >/proc/$pid/autogroup
                 cpu=$(pgrep --lightweight /TCG)
                 for thread in $(ls /proc/$pid/task); do
                     [ $thread = $cpu ] && cores={own} || cores={others}
                     renice -n -15 -p $thread && taskset --pid --cpu-list $cores $thread ||
                         [ ! -e /proc/$pid/task/$thread ]
                 done
             done"
        ))
        .ok();
    }
}
