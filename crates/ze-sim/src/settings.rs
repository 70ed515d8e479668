//! Parses the settings in `ZE_SIM`, which are words such as `hertz=19200000,kernel.gemm=2000000`.

use std::fs::File;
use std::sync::LazyLock;

use lanescope_level_zero::{ZE_API_VERSION_1_0, ZE_API_VERSION_CURRENT};
use rustc_hash::FxHashMap;

/// What a kernel does to the counters.
#[derive(Clone, Copy)]
pub struct Profile {
    /// This field and the next two are percentages.
    pub active: u64,
    pub stalled: u64,
    pub occupancy: u64,
    /// This field and the next are for each work item.
    pub read_bytes: u64,
    pub written_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ToolsFault {
    NoMetrics,
    NoPermission,
    Busy,
    BadReports,
    /// As xe does, a read after an overflow of stalls gives nothing but the warning.
    EmptyRead,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trap {
    PageFault,
    Exception,
    /// A page fault that stops no thread.
    StrayAccess,
}

pub struct Settings {
    pub devices: usize,
    pub tiles: usize,
    pub api_version: u32,
    pub hertz: u64,
    pub offset_ticks: u64,
    pub drift_ppm: f64,
    pub global_bits: u32,
    pub kernel_bits: u32,
    /// What a metric group claims of its stamps, if not the truth.
    pub metric_bits: Option<u32>,
    /// The time from a submit to the start on an idle queue. Below zero, work is stamped before its
    /// submit.
    pub latency_ns: i64,
    pub kernel_ns: i64,
    pub kernel_ns_by_name: FxHashMap<String, i64>,
    pub has_stamps: bool,
    pub has_clock: bool,
    /// The device is lost once this many ops have run.
    pub lose_after: Option<u64>,
    /// A kernel of this name never ends.
    pub hang: Option<String>,
    pub log: Option<File>,
    pub enables_metrics: bool,
    pub tools_fault: Option<ToolsFault>,
    pub buffer_reports: usize,
    /// The settings for [`Profile`], by names such as `active` and `active.gemm`.
    profile_values: FxHashMap<String, u64>,
    pub enables_debugging: bool,
    pub has_debugger: bool,
    pub wraps_debug_info: bool,
    /// The trap at the end of a kernel, by the kernel's name.
    pub traps: FxHashMap<String, Trap>,
    pub fault_address: u64,
}

static SETTINGS: LazyLock<Option<Settings>> = LazyLock::new(|| {
    let parsed = Settings::parse(&std::env::var("ZE_SIM").unwrap_or_default());
    parsed
        .inspect_err(|word| {
            eprintln!("ze-sim: cannot use {word:?} in ZE_SIM\n  fix: see docs/simulator.md")
        })
        .ok()
});

/// Whether `ZE_SIM` could be parsed. `zeInit` fails otherwise, so nothing else meets bad settings.
pub fn are_sound() -> bool {
    SETTINGS.is_some()
}

pub fn get() -> &'static Settings {
    static DEFAULT: LazyLock<Settings> = LazyLock::new(Settings::default);
    SETTINGS.as_ref().unwrap_or_else(|| &DEFAULT)
}

impl Default for Settings {
    fn default() -> Self {
        let is_set = |variable| std::env::var(variable).is_ok_and(|value| value == "1");
        Self {
            devices: 1,
            tiles: 0,
            api_version: ZE_API_VERSION_CURRENT,
            hertz: 12_000_048,
            offset_ticks: 0,
            drift_ppm: 0.0,
            global_bits: 36,
            kernel_bits: 32,
            metric_bits: None,
            latency_ns: 5_000,
            kernel_ns: 20_000,
            kernel_ns_by_name: FxHashMap::default(),
            has_stamps: true,
            has_clock: true,
            lose_after: None,
            hang: None,
            log: None,
            enables_metrics: is_set("ZET_ENABLE_METRICS"),
            tools_fault: None,
            buffer_reports: 65_536,
            profile_values: FxHashMap::default(),
            enables_debugging: is_set("ZET_ENABLE_PROGRAM_DEBUGGING"),
            has_debugger: true,
            wraps_debug_info: false,
            traps: FxHashMap::default(),
            fault_address: 0xdead_b000,
        }
    }
}

impl Settings {
    pub fn profile(&self, kernel: &str) -> Profile {
        let value = |name: &str, default| {
            let own = self.profile_values.get(&format!("{name}.{kernel}"));
            own.or(self.profile_values.get(name))
                .copied()
                .unwrap_or(default)
        };
        Profile {
            active: value("active", 60),
            stalled: value("stall", 30),
            occupancy: value("occupancy", 80),
            read_bytes: value("read", 8),
            written_bytes: value("write", 4),
        }
    }

    /// Parses the settings, or returns the first bad word.
    fn parse(words: &str) -> Result<Self, String> {
        let mut settings = Self::default();
        words
            .split_terminator(',')
            .try_for_each(|word| settings.set(word).ok_or(word))?;
        Ok(settings)
    }

    fn set(&mut self, word: &str) -> Option<()> {
        let (name, value) = word.split_once('=')?;
        let bits = || value.parse().ok().filter(|bits| (1..=64).contains(bits));
        let nanos = || value.parse().ok().filter(|ns| (0..1 << 50).contains(ns));
        match (name, value) {
            ("devices", _) => self.devices = value.parse().ok().filter(|count| *count <= 64)?,
            ("tiles", _) => self.tiles = value.parse().ok().filter(|count| *count <= 16)?,
            ("api", _) => {
                self.api_version =
                    ZE_API_VERSION_1_0 + u32::from(value.strip_prefix("1.")?.parse::<u16>().ok()?)
            }
            ("hertz", _) => {
                self.hertz = value
                    .parse()
                    .ok()
                    .filter(|hertz| (100_000..=1_000_000_000).contains(hertz))?
            }
            ("offset", _) => self.offset_ticks = value.parse().ok()?,
            ("drift_ppm", _) => {
                self.drift_ppm = value.parse().ok().filter(|ppm: &f64| ppm.abs() < 1e5)?
            }
            ("global_bits", _) => self.global_bits = bits()?,
            ("kernel_bits", _) => self.kernel_bits = bits()?,
            ("metric_bits", _) => self.metric_bits = Some(bits()?),
            ("latency", _) => self.latency_ns = value.parse::<i32>().ok()?.into(),
            ("kernel", _) => self.kernel_ns = nanos()?,
            ("fault", "no_stamps") => self.has_stamps = false,
            ("fault", "no_clock") => self.has_clock = false,
            ("lose_after", _) => self.lose_after = Some(value.parse().ok()?),
            ("hang", _) => self.hang = Some(value.into()),
            ("log", _) => {
                self.log = Some(File::options().create(true).append(true).open(value).ok()?)
            }
            ("fault", "no_metrics") => self.tools_fault = Some(ToolsFault::NoMetrics),
            ("fault", "no_permission") => self.tools_fault = Some(ToolsFault::NoPermission),
            ("fault", "busy") => self.tools_fault = Some(ToolsFault::Busy),
            ("fault", "bad_reports") => self.tools_fault = Some(ToolsFault::BadReports),
            ("fault", "empty_read") => self.tools_fault = Some(ToolsFault::EmptyRead),
            ("fault", "no_debugger") => self.has_debugger = false,
            ("buffer", _) => {
                self.buffer_reports = value
                    .parse()
                    .ok()
                    .filter(|count| (1..=1 << 20).contains(count))?
            }
            ("debug_info", "elf" | "ctni") => self.wraps_debug_info = value == "ctni",
            ("page_fault", _) => _ = self.traps.insert(value.into(), Trap::PageFault),
            ("exception", _) => _ = self.traps.insert(value.into(), Trap::Exception),
            ("stray_access", _) => _ = self.traps.insert(value.into(), Trap::StrayAccess),
            ("fault_address", _) => {
                self.fault_address = u64::from_str_radix(value.strip_prefix("0x")?, 16).ok()?
            }
            _ => {
                let most = match name.split('.').next()? {
                    "active" | "stall" | "occupancy" => 100,
                    "read" | "write" => 1 << 32,
                    _ => {
                        self.kernel_ns_by_name
                            .insert(name.strip_prefix("kernel.")?.into(), nanos()?);
                        return Some(());
                    }
                };
                self.profile_values.insert(
                    name.into(),
                    value.parse().ok().filter(|value| *value <= most)?,
                );
            }
        }
        Some(())
    }
}
