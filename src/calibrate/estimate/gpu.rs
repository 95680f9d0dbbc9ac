//! GPUs' published figures.

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Gpu {
    pub name: &'static str,
    /// As CUDA reports it, which is less than the name says.
    pub memory_gib: f64,
    pub terabytes_per_second: f64,
    /// Dense, at 16 bits.
    pub teraflops: f64,
    /// How many times faster it multiplies at 8 bits and at 4. With no such units, 1.
    pub fp8_speedup: f64,
    pub fp4_speedup: f64,
    /// Gigabytes per second, one way: to the other GPUs, and from the host's memory.
    pub link: f64,
    pub host_link: f64,
}

const PCIE_4: f64 = 25.0;
const PCIE_5: f64 = 50.0;

const fn gpu(name: &'static str, sizes: [f64; 3], speedups: [f64; 2], links: [f64; 2]) -> Gpu {
    let ([memory_gib, terabytes_per_second, teraflops], [link, host_link]) = (sizes, links);
    let [fp8_speedup, fp4_speedup] = speedups;
    Gpu {
        name,
        memory_gib,
        terabytes_per_second,
        teraflops,
        fp8_speedup,
        fp4_speedup,
        link,
        host_link,
    }
}

impl Gpu {
    pub const KNOWN: [Self; 13] = [
        gpu("h20", [95.0, 4.0, 148.0], [2.0, 1.0], [450.0, PCIE_5]),
        gpu("h100", [79.2, 3.35, 989.0], [2.0, 1.0], [450.0, PCIE_5]),
        gpu("h200", [139.8, 4.8, 989.0], [2.0, 1.0], [450.0, PCIE_5]),
        gpu("b200", [178.4, 7.7, 2250.0], [2.0, 4.0], [900.0, PCIE_5]),
        gpu("b300", [267.7, 7.7, 2250.0], [2.0, 6.0], [900.0, PCIE_5]),
        gpu("gb200", [184.0, 8.0, 2500.0], [2.0, 4.0], [900.0, 200.0]),
        gpu("gb300", [276.5, 8.0, 2500.0], [2.0, 6.0], [900.0, 200.0]),
        gpu("a100", [79.2, 2.039, 312.0], [1.0, 1.0], [300.0, PCIE_4]),
        gpu("l40s", [44.4, 0.864, 362.0], [2.0, 1.0], [PCIE_4, PCIE_4]),
        gpu("l4", [22.0, 0.3, 121.0], [2.0, 1.0], [PCIE_4, PCIE_4]),
        gpu("rtx-pro-6000", [95.0, 1.79, 504.0], [2.0, 4.0], [PCIE_5, PCIE_5]),
        gpu("rtx-5090", [31.4, 1.79, 210.0], [2.0, 8.0], [PCIE_5, PCIE_5]),
        gpu("rtx-4090", [23.5, 1.008, 165.0], [2.0, 1.0], [PCIE_4, PCIE_4]),
    ];

    /// What is assumed of one that is known only by its memory, bandwidth and arithmetic.
    pub const OTHER: Self = gpu("GPU", [0.0; 3], [2.0, 1.0], [450.0, PCIE_5]);

    pub fn named(name: &str) -> Option<Self> {
        Self::KNOWN.into_iter().find(|gpu| gpu.name.eq_ignore_ascii_case(name))
    }

    /// vLLM's defaults for `--max-num-batched-tokens` and `--max-num-seqs`.
    pub(super) fn batch_limits(self) -> (u32, u32) {
        match self.memory_gib {
            160.0.. => (16_384, 1024),
            70.0.. if self.name != "a100" => (8192, 1024),
            _ => (2048, 256),
        }
    }
}
