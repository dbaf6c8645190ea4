//! Names the targets for which AWS-LC does not build, as `Cargo.toml` lists them.

fn main() {
    let is = |key: &str, value: &str| std::env::var(key).is_ok_and(|found| found == value);
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(portable)");
    if is("CARGO_CFG_TARGET_OS", "none")
        || is("CARGO_CFG_TARGET_ENV", "sgx")
        || is("CARGO_CFG_TARGET_FAMILY", "wasm")
    {
        println!("cargo::rustc-cfg=portable");
    }
}
