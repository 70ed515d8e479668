mod solver {
    #[inline(never)]
    pub fn relax(x: u32) -> u32 {
        assert!(x % 5 != 4, "a panic unwinds through a patched function");
        x / 2
    }
}

fn main() {
    std::panic::set_hook(Box::new(|_| {}));
    let relax = |x| std::panic::catch_unwind(|| solver::relax(std::hint::black_box(x))).ok();
    println!("{}", (0..10).filter_map(relax).sum::<u32>());
}
