//! Lists the metrics that a chip has. A metric's name is a base and a suffix, as in
//! `dram__bytes_read` and `.sum`.

use std::ffi::{CString, c_char, c_int};

use lanescope_format::record::metrics::Summing;

use crate::parameters::{
    Availability, BaseMetrics, ChipName, Handle, HostClose, HostOpen, Properties, SubMetrics,
};
use crate::presets::{self, SHARE_OF_PEAK};
use crate::profiler::{Image, Profiler};
use crate::{Metric, Problem, text};

/// The suffix that a bare base gets, for each of CUPTI's kinds of metric: counters, ratios and
/// throughputs.
const USUAL_SUFFIXES: [&str; 3] = [".sum", ".ratio", SHARE_OF_PEAK];

/// The two ways to read counters, each of which has its own metrics. The numbers are CUPTI's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    PerKernel = 0,
    Sampled = 1,
}

/// The GPU chip of one device.
pub struct Chip<'a> {
    pub(crate) profiler: &'a Profiler,
    pub(crate) device: usize,
    /// The chip's name, such as `GH100`.
    pub(crate) name: CString,
    /// CUPTI's record of which counters can be sampled, once [`Self::check_counters`] has asked.
    availability: Option<Image>,
}

impl<'a> Chip<'a> {
    pub fn of_device(profiler: &'a Profiler, device: u32) -> Result<Self, Problem> {
        let device = device as usize;
        // SAFETY: the name that comes back is a C string.
        let name = unsafe {
            text(
                profiler
                    .call(ChipName {
                        device,
                        ..<_>::default()
                    })?
                    .name,
            )
        };
        Ok(Self {
            profiler,
            device,
            name: CString::new(name).unwrap_or_default(),
            availability: None,
        })
    }

    /// Asks the device which counters it can sample now, which fails if they are busy or forbidden.
    pub fn check_counters(&mut self) -> Result<(), Problem> {
        let query = Availability {
            device: self.device,
            ..<_>::default()
        };
        // SAFETY: the first call gives the size that the second fills.
        unsafe {
            let query = self.profiler.call(query)?;
            let mut image = Image::new(query.bytes);
            self.profiler.call(Availability {
                image: image.start_mut(),
                ..query
            })?;
            self.availability = Some(image);
        }
        Ok(())
    }

    pub fn catalogue(&self, method: Method) -> Result<Catalogue<'a>, Problem> {
        let availability = self
            .availability
            .as_ref()
            .filter(|_| method == Method::Sampled);
        let availability = availability.map_or(std::ptr::null(), Image::start);
        let open = HostOpen {
            method: method as c_int,
            chip: self.name.as_ptr(),
            availability,
            ..<_>::default()
        };
        // SAFETY: the name and the image are CUPTI's own.
        let host = unsafe { self.profiler.call(open) }?.host;
        Ok(Catalogue {
            profiler: self.profiler,
            host,
        })
    }
}

/// One chip's metrics for one method. It owns what CUPTI calls a host object.
pub struct Catalogue<'a> {
    pub(crate) profiler: &'a Profiler,
    pub(crate) host: Handle,
}

impl Catalogue<'_> {
    /// Returns every base, with its usual suffix.
    pub fn names(&self) -> Vec<String> {
        let of_kind = |(kind, suffix): (c_int, &'static str)| {
            // SAFETY: the host is open, and lists `count` C strings.
            let bases = unsafe {
                let list = self.profiler.call(BaseMetrics {
                    host: self.host,
                    kind,
                    ..<_>::default()
                });
                list.map(|list| texts(list.names, list.count))
                    .unwrap_or_default()
            };
            bases.into_iter().map(move |base| base + suffix)
        };
        (0..).zip(USUAL_SUFFIXES).flat_map(of_kind).collect()
    }

    /// Returns every full name that has the same base as this one.
    pub fn siblings(&self, name: &str) -> Vec<String> {
        let (base, _) = split(name);
        let (Some(Properties { kind, .. }), Ok(name)) = (self.properties(base), CString::new(base))
        else {
            return Vec::new();
        };
        let query = SubMetrics {
            host: self.host,
            kind,
            name: name.as_ptr(),
            ..<_>::default()
        };
        // SAFETY: the host is open, and lists `count` C strings.
        let suffixes = unsafe {
            self.profiler
                .call(query)
                .map(|list| texts(list.suffixes, list.count))
        };
        suffixes
            .iter()
            .flatten()
            .map(|suffix| format!("{base}{suffix}"))
            .collect()
    }

    /// Looks up a metric. A bare base gets its usual suffix.
    pub fn find(&self, name: &str) -> Option<Metric> {
        let properties = self.properties(name)?;
        let (_, suffix) = split(name);
        let usual = if suffix.is_empty() {
            USUAL_SUFFIXES.get(properties.kind as usize)?
        } else {
            &""
        };
        let name = format!("{name}{usual}");
        let properties = self.properties(&name)?;
        // SAFETY: both are null, or C strings that last as long as the host.
        let (unit, description) = unsafe { (text(properties.unit), text(properties.description)) };
        Some(Metric {
            unit: match unit.as_str() {
                "byte" => "bytes".into(),
                "nanosecond" => "ns".into(),
                _ => unit,
            },
            description,
            // `.avg` is over the chip's units, and still a count.
            summing: if matches!(split(&name).1, ".sum" | ".avg" | ".min" | ".max") {
                Summing::Sum
            } else {
                Summing::Mean
            },
            role: presets::role_of(&name),
            name,
        })
    }

    fn properties(&self, name: &str) -> Option<Properties> {
        let name = CString::new(name).ok()?;
        // SAFETY: the host is open.
        unsafe {
            self.profiler
                .call(Properties {
                    host: self.host,
                    name: name.as_ptr(),
                    ..<_>::default()
                })
                .ok()
        }
    }
}

impl Drop for Catalogue<'_> {
    fn drop(&mut self) {
        // SAFETY: the host is open, and not used again.
        let _ = unsafe {
            self.profiler.call(HostClose {
                host: self.host,
                ..<_>::default()
            })
        };
    }
}

/// Splits a name into its base and its suffix. A base may have dots too, as in
/// `TPC.TriageCompute.sm__cycles_active`.
pub(crate) fn split(name: &str) -> (&str, &str) {
    let unit_end = name.find("__").unwrap_or(0);
    name.split_at(
        name[unit_end..]
            .find('.')
            .map_or(name.len(), |dot| unit_end + dot),
    )
}

/// # Safety
///
/// `list` must point to `count` pointers, each of which is null or a C string.
unsafe fn texts(list: *const *const c_char, count: usize) -> Vec<String> {
    // SAFETY: the index is below `count`, so it reads one of the list's C strings.
    (0..count)
        .map(|index| unsafe { text(*list.add(index)) })
        .collect()
}
