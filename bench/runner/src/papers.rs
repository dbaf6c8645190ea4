//! The figures that the papers give in their text or tables. All were measured on hardware.

pub const SOURCES: &str = "\
- NestedSGX: the paper that nsgx follows, on an EPYC 7543, and for Intel's SGX a Xeon E3-1270 v6. \
Tables and sections are those of its preprint (arXiv 2402.11438). Of the final version, *The Road to \
Trust* (NDSS 2025), only the abstract was at hand. It has the calls' cost, as 1.9 to 2.1 times Intel's, \
and lowers the mean overhead of I/O workloads from 23% to under 15.68%.
- Dinh Ngoc: Dinh Ngoc et al., *Everything You Should Know about Intel SGX Performance on \
Virtualized Systems*, SIGMETRICS 2019.
- IBM: a post of IBM Research Haifa on SGX's throughput by input size, on a Core i7-6820HQ.
- Li: Li, Xia and Chen's paper on memory under SGX2, Journal of Software 33(6), 2022, on a Xeon \
Platinum 8369B.
";

/// The abstract of NestedSGX's final version: the least and the most cycles for a call.
pub const NESTED_CALL: [f64; 2] = [32_000.0, 34_000.0];

/// NestedSGX's preprint, table 2: the cycles of an empty ECALL and OCALL in Intel's SDK.
pub const CALLS: [(&str, [f64; 2]); 2] =
    [("Intel's SGX", [14_437.0, 12_586.0]), ("simulation mode", [5_500.0, 3_927.0])];

/// NestedSGX's mean time in an enclave over its baseline, and the section that has it.
pub const RATIOS: [(&str, f64, &str); 4] = [
    ("compute", 1.021, "§6.2, nbench, over simulation mode"),
    ("memory", 1.0 / 0.987, "§6.2, 98.7% of the bandwidth"),
    ("sqlite", 1.23, "§6.3"),
    ("tls", 1.359, "§6.3"),
];

/// Li, table 2: cycles of the instruction alone, without ETRACK. EEXTEND's are for 256 bytes.
pub const LEAVES: [(&str, f64); 8] = [
    ("ecreate", 30_000.0),
    ("eadd", 5_300.0),
    ("eextend", 2_600.0),
    ("einit", 58_000.0),
    ("eremove", 1_400.0),
    ("eaug", 8_300.0),
    ("emodpr_etrack", 3_500.0),
    ("emodt_etrack", 3_500.0),
];

/// IBM: OpenSSL's SHA-256 does 435 MB/s on large inputs, and the SDK's in an enclave 350.
pub const SHA256_RATIO: f64 = 435.0 / 350.0;
/// Dinh Ngoc, §4.5: an eviction in a VM with 4 threads in the enclave, over one with 1.
pub const EVICTION_GROWTH: f64 = 1.12;
