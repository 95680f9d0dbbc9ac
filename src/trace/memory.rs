//! Whether a trace will fit, asked beforehand since a failed allocation ends the process.

/// What a request and a run of block ids take at the peak of reading and describing a trace.
const REQUEST_BYTES: u64 = 600;
const ID_RUN_BYTES: u64 = 40;

pub(super) fn needed_for(requests: usize, id_runs: usize) -> u64 {
    requests as u64 * REQUEST_BYTES + id_runs as u64 * ID_RUN_BYTES
}

/// The error goes on from the name of what wouldn't fit.
pub(super) fn check_room(bytes: u64) -> Result<(), String> {
    // Only a limit on the address space refuses memory that isn't touched.
    let mut probe = Vec::<u8>::new();
    let reserved = probe.try_reserve_exact(bytes.try_into().unwrap_or(usize::MAX));
    std::hint::black_box(&probe);
    if reserved.is_ok() && available().is_none_or(|available| bytes <= available) {
        return Ok(());
    }
    Err(format!("would need about {:.1} GB of memory, more than is available", bytes as f64 / 1e9))
}

/// The least that the machine and the container have left, where Linux tells.
fn available() -> Option<u64> {
    let number = |path: &str, key: &str| -> Option<u64> {
        let text = std::fs::read_to_string(path).ok()?;
        text.split_once(key)?.1.split_whitespace().next()?.parse().ok()
    };
    let machine = number("/proc/meminfo", "MemAvailable:")? * 1024;
    let own = number("/proc/self/status", "VmRSS:")? * 1024;
    let container = number("/sys/fs/cgroup/memory.max", "").map(|most| most.saturating_sub(own));
    Some(container.map_or(machine, |container| container.min(machine)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_than_any_machine_has_is_refused_with_its_size() {
        assert_eq!(check_room(needed_for(1000, 1000)), Ok(()));
        assert!(check_room(10_u64.pow(15)).unwrap_err().contains("1000000.0 GB"));
    }
}
