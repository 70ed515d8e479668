//! Exact counts for each kernel. The range profiler is on from the entry of the driver's launch to
//! its exit, and takes whatever is launched meanwhile. So a counted launch has the driver to
//! itself, and other launches wait.

use std::cell::Cell;
use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use lanescope_format::loss::LossCode;
use lanescope_format::record::SiteId;
use lanescope_format::record::metrics::MetricId;
use lanescope_format::time::ClockPair;
use lanescope_nvidia::catalogue::Method;
use lanescope_nvidia::ranges::KernelCounter;
use lanescope_nvidia::{Metric, Problem};

use super::{chip, choose, counted_ops, define, device_of, report, with_ids};
use crate::core::guard::lock;
use crate::core::{clock, recorder};
use crate::sources::cuda::correlations::IDS;
use crate::sources::cuda::cupti::{Call, DRIVER_DOMAIN, Handle, MAX_CALLBACK_ID};
use crate::sources::cuda::{Connection, activity, calls};
use crate::sources::shared::metrics;

const IN_GRAPH: &str = "launches of CUDA graphs have no exact counts";
const IN_CAPTURE: &str =
    "kernels have no exact counts, since a CUDA graph was being captured meanwhile";
const COLLECTIVE: &str =
    "NCCL and NVSHMEM kernels have no exact counts, since they cannot run alone";
const UNCOUNTED: &str = "kernels have no exact counts, since CUPTI gave none";

#[derive(Clone, Copy)]
enum Kind {
    Kernel,
    Graph,
    BeginCapture,
    EndCapture,
}

/// The driver's functions that matter here, by callback id.
static KINDS: OnceLock<Vec<Option<Kind>>> = OnceLock::new();
/// The devices that have been met, or `None` once the counters have been given up.
static DEVICES: RwLock<Option<Vec<Device>>> = RwLock::new(Some(Vec::new()));
/// The streams that are being captured. The profiler waits for the context, which would break their
/// capture.
static CAPTURES: Mutex<Vec<usize>> = Mutex::new(Vec::new());

struct Device {
    number: u32,
    /// The metrics to count. It is empty if the device cannot count.
    metrics: Vec<Metric>,
    ids: Vec<MetricId>,
    /// The open counter, and the address of its context. A device's counters serve one context at a
    /// time.
    counter: Option<(usize, KernelCounter<'static>)>,
}

type Exclusive = RwLockWriteGuard<'static, Option<Vec<Device>>>;

/// What a call holds from its entry to its exit.
enum Turn {
    /// The call is not counted, and runs beside others. `loss` says why, if it should have been.
    Beside {
        _shared: RwLockReadGuard<'static, Option<Vec<Device>>>,
        loss: Option<&'static str>,
    },
    /// The call is counted, on the device at `index`.
    Alone {
        devices: Exclusive,
        index: usize,
        kernel: SiteId,
        began: ClockPair,
    },
}

thread_local! {
    /// The turn of the call in progress. It has no destructor, since threads also launch while they
    /// end.
    static TURN: Cell<Option<ManuallyDrop<Turn>>> = const { Cell::new(None) };
}

pub fn enable(connection: &Connection) {
    let kind_of = |id| {
        let kind = match calls::name_of(&connection.cupti, DRIVER_DOMAIN, id)? {
            "cuLaunchKernel" | "cuLaunchKernelEx" | "cuLaunchCooperativeKernel" => Kind::Kernel,
            "cuLaunch" | "cuLaunchGrid" | "cuLaunchGridAsync" => Kind::Kernel,
            "cuGraphLaunch" => Kind::Graph,
            "cuStreamBeginCapture" | "cuStreamBeginCaptureToGraph" => Kind::BeginCapture,
            "cuStreamBeginCaptureToCig" | "cuStreamBeginRecaptureToGraph" => Kind::BeginCapture,
            "cuStreamEndCapture" | "cuStreamEndCaptureToCig" => Kind::EndCapture,
            _ => return None,
        };
        connection.listen(DRIVER_DOMAIN, id);
        Some(kind)
    };
    KINDS.get_or_init(|| (0..MAX_CALLBACK_ID).map(kind_of).collect());
}

/// Takes a turn at the entry to a driver call, and ends it at the exit.
///
/// # Safety
/// `call` must be CUPTI's, and of the driver's function with this id.
pub unsafe fn on_call(id: u32, call: &Call) -> Option<()> {
    let kind = (*KINDS.get()?.get(id as usize)?)?;
    let turn = TURN.take().map(ManuallyDrop::into_inner);
    // SAFETY: `call` is CUPTI's. A launch names its kernel, and a capture's first parameter is its
    // stream.
    unsafe {
        if !call.is_exit() {
            drop(turn);
            let symbol = matches!(kind, Kind::Kernel)
                .then(|| call.symbol_name.as_ref())
                .flatten();
            TURN.set(
                enter(kind, symbol.map(|symbol| CStr::from_ptr(symbol)), call)
                    .map(ManuallyDrop::new),
            );
            return Some(());
        }
        let stream = || {
            call.parameters
                .cast::<usize>()
                .as_ref()
                .copied()
                .unwrap_or_default()
        };
        match kind {
            Kind::BeginCapture if !call.failed() => lock(&CAPTURES).push(stream()),
            Kind::EndCapture => {
                let mut captures = lock(&CAPTURES);
                captures
                    .iter()
                    .position(|captured| *captured == stream())
                    .map(|index| captures.swap_remove(index));
            }
            _ => {}
        }
        exit(turn?, call.correlation, call.failed())
    }
}

fn exclusive() -> Exclusive {
    DEVICES.write().unwrap_or_else(PoisonError::into_inner)
}

fn enter(kind: Kind, symbol: Option<&CStr>, call: &Call) -> Option<Turn> {
    let loss = match (
        kind,
        symbol.map(|symbol| (symbol, symbol.to_string_lossy())),
    ) {
        _ if recorder::is_paused() => None,
        (Kind::Graph, _) => Some(IN_GRAPH),
        (Kind::Kernel, None) => Some(UNCOUNTED),
        (_, Some((symbol, name))) if metrics::wants_dispatch(&name) => {
            if name.contains("nccl") || name.contains("nvshmem") {
                Some(COLLECTIVE)
            } else {
                match begin(symbol, call) {
                    Ok(turn) => return turn,
                    Err(loss) => Some(loss),
                }
            }
        }
        _ => None,
    };
    // Once CUPTI is the program's, the agent may never hear of the exit, so it must hold no lock.
    let shared = DEVICES.read().unwrap_or_else(PoisonError::into_inner);
    shared.is_some().then(|| Turn::Beside {
        _shared: shared,
        loss,
    })
}

/// Takes the driver for this launch alone, and starts counting. An error is the reason for a loss.
fn begin(symbol: &CStr, call: &Call) -> Result<Option<Turn>, &'static str> {
    let (number, kernel) = device_of(call.context)
        .zip(activity::kernel_site(symbol))
        .ok_or(UNCOUNTED)?;
    let mut guard = exclusive();
    let Some(devices) = guard.as_mut() else {
        return Ok(None);
    };
    if !lock(&CAPTURES).is_empty() {
        return Err(IN_CAPTURE);
    }
    let index = devices
        .iter()
        .position(|device| device.number == number)
        .unwrap_or_else(|| {
            devices.push(Device::new(number));
            devices.len() - 1
        });
    let device = &mut devices[index];
    if !device.metrics.is_empty() {
        device
            .begin(call.context)
            .unwrap_or_else(|problem| device.give_up(problem));
    }
    if device.metrics.is_empty() {
        return Ok(Some(Turn::Beside {
            _shared: RwLockWriteGuard::downgrade(guard),
            loss: None,
        }));
    }
    counted_ops::expect(call.correlation);
    Ok(Some(Turn::Alone {
        devices: guard,
        index,
        kernel,
        began: clock::pair(),
    }))
}

fn exit(turn: Turn, id: u32, failed: bool) -> Option<()> {
    match turn {
        Turn::Beside { loss, .. } => recorder::count_loss(
            LossCode::MetricsMissing,
            loss?,
            u64::from(!failed && !calls::was_captured()),
        ),
        Turn::Alone {
            mut devices,
            index,
            kernel,
            began,
        } => {
            let device = devices.as_mut()?.get_mut(index)?;
            let ended = clock::pair();
            let counts = device.counter.as_mut()?.1.end().unwrap_or_else(|problem| {
                // A launch that fails leaves nothing to decode, through no fault of the counters.
                if !failed {
                    device.give_up(problem);
                }
                None
            });
            let ticks = counts
                .as_ref()
                .map(|counts| (counts.duration_ns / clock::ns_per_tick(began, ended)) as u64);
            counted_ops::settle(
                id,
                ticks.map(|ticks| ended.ticks.0.saturating_sub(ticks)..ended.ticks.0),
            );
            match counts {
                Some(counts) => {
                    let values = with_ids(&device.ids, counts.values);
                    metrics::write_counts(device.number, kernel, Some(IDS.widen(id)), &values);
                }
                None => {
                    recorder::count_loss(LossCode::MetricsMissing, UNCOUNTED, u64::from(!failed))
                }
            }
        }
    }
    Some(())
}

impl Device {
    fn new(number: u32) -> Self {
        let mut device = Self {
            number,
            metrics: Vec::new(),
            ids: Vec::new(),
            counter: None,
        };
        let names: Vec<_> = metrics::request()
            .iter()
            .flat_map(|request| &request.per_kernel)
            .map(String::as_str)
            .collect();
        match chip(number).and_then(|chip| choose(&chip, number, Method::PerKernel, &names)) {
            Ok(metrics) => {
                device.ids = metrics.iter().map(define).collect();
                device.metrics = metrics;
            }
            Err(problem) => device.give_up(problem),
        }
        device
    }

    fn begin(&mut self, context: Handle) -> Result<(), Problem> {
        let counter = match self
            .counter
            .take()
            .filter(|(own, _)| *own == context.addr())
        {
            Some((_, counter)) => counter,
            // SAFETY: the context is in a launch on this device, and `forget` hears of its end.
            None => unsafe { KernelCounter::open(&chip(self.number)?, context, &self.metrics) }?,
        };
        self.counter.insert((context.addr(), counter)).1.begin()
    }

    fn give_up(&mut self, problem: Problem) {
        report(self.number, "counted no further kernels", problem);
        self.counter = None;
        self.metrics = Vec::new();
    }
}

/// Closes the counter of a context that is about to be destroyed.
pub fn forget(context: Handle) {
    for device in exclusive().iter_mut().flatten() {
        device.counter.take_if(|(own, _)| *own == context.addr());
    }
}

/// Frees the counters for good.
pub fn release() {
    *exclusive() = None;
}
