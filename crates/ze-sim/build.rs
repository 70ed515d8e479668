//! The loader may close the driver while a queue's thread still runs its code.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
