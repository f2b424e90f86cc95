//! Measures a server's CPU, memory and disk usage. Linux only.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::Process;

pub struct ResourceUsage {
    pub cpu_time: Duration,
    pub resident_bytes: u64,
    pub disk_bytes: u64,
}

impl ResourceUsage {
    pub fn from_process(process: &Process, data_dir: &Path) -> Result<Self> {
        let (cpu_time, resident_bytes) = (process.read_cpu_time()?, process.read_resident_bytes()?);
        Ok(Self { cpu_time, resident_bytes, disk_bytes: measure_disk_bytes(data_dir)? })
    }
}

/// Returns the disk space allocated to the files under `directory`, recursively.
pub fn measure_disk_bytes(directory: &Path) -> Result<u64> {
    const BLOCK_BYTES: u64 = 512;
    let mut bytes = 0;
    for entry in std::fs::read_dir(directory)?.flatten() {
        bytes += match entry.metadata() {
            Ok(metadata) if metadata.is_dir() => measure_disk_bytes(&entry.path())?,
            // A file may be deleted between `read_dir` and `metadata`.
            metadata => metadata.map_or(0, |metadata| metadata.blocks() * BLOCK_BYTES),
        };
    }
    Ok(bytes)
}

pub fn to_mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
