//! Facts about this machine.

use std::fs;

use anyhow::Result;
use paddock_protocol::Mebibytes;

pub fn memory() -> Mebibytes {
    let system = rustix::system::sysinfo();
    Mebibytes::from_bytes(system.totalram * u64::from(system.mem_unit))
}

pub fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// The first CPU's lines of `/proc/cpuinfo` whose names start with one of `keys`.
pub fn cpu_facts(keys: &[&str]) -> Result<Vec<String>> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let first_cpu = cpuinfo.lines().take_while(|line| !line.is_empty());
    Ok(first_cpu
        .filter(|line| keys.iter().any(|key| line.starts_with(key)))
        .map(String::from)
        .collect())
}

pub fn cpu_model() -> String {
    let line = cpu_facts(&["model name"]).unwrap_or_default().concat();
    line.split_once(": ").map_or("an unknown CPU", |(_, model)| model).trim().to_owned()
}
