//! Reads what Nsight Systems says of waits: those for a device's work, which become edges, and
//! those in the operating system, which become rows of `waits`.

use std::io;

use lanescope_model::{Site, WaitKind};
use rustc_hash::FxHashMap;

use super::{GlobalId, Reader};
use crate::collector::{Clue, Collector, Event, Name, Stream, What};
use crate::database::NamedRow;
use crate::job::{Job, Stamp};

const SYNCS: &str = "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION";
const EVENT_RECORDS: &str = "CUPTI_ACTIVITY_KIND_CUDA_EVENT";
const OVERHEADS: [&str; 2] = ["CUPTI_ACTIVITY_KIND_OVERHEAD", "PROFILER_OVERHEAD"];
pub const SCHEDULING: &str = "SCHED_EVENTS";
pub const TABLES: [&str; 5] = [SYNCS, EVENT_RECORDS, OVERHEADS[0], OVERHEADS[1], SCHEDULING];

/// Values of `syncType`, which are CUPTI's.
const EVENT_SYNC: u8 = 1;
const STREAM_WAIT: u8 = 2;
const STREAM_SYNC: u8 = 3;
const CONTEXT_SYNC: u8 = 4;

/// The calls of the C library whose names say what they wait for. `poll` and its kin are not among
/// them, since they wait for sockets, pipes and drivers alike.
#[rustfmt::skip]
const BLOCKING_CALLS: &[(WaitKind, &[&str])] = &[
    (WaitKind::Sleep, &["clock_nanosleep", "nanosleep", "pause", "sleep", "usleep"]),
    (WaitKind::Lock, &[
        "flock", "lockf", "pthread_mutex_lock", "pthread_mutex_timedlock", "pthread_rwlock_rdlock",
        "pthread_rwlock_timedrdlock", "pthread_rwlock_timedwrlock", "pthread_rwlock_wrlock",
    ]),
    (WaitKind::Thread, &[
        "pthread_barrier_wait", "pthread_cond_clockwait", "pthread_cond_timedwait",
        "pthread_cond_wait", "pthread_join", "sem_clockwait", "sem_timedwait", "sem_wait",
    ]),
    (WaitKind::Process, &["pclose", "system", "wait", "wait3", "wait4", "waitid", "waitpid"]),
    (WaitKind::Network, &[
        "accept", "accept4", "connect", "recv", "recvfrom", "recvmsg", "send", "sendmsg", "sendto",
    ]),
    (WaitKind::File, &[
        "fclose", "fdatasync", "fflush", "fgets", "fopen", "fread", "fsync", "fwrite", "open",
        "openat", "pread", "pwrite", "read", "readv", "write", "writev",
    ]),
];

fn kind_of(function: &str) -> Option<WaitKind> {
    let function = function.trim_end_matches("64");
    let mut rows = BLOCKING_CALLS.iter();
    rows.find(|(_, names)| names.contains(&function))
        .map(|(kind, _)| *kind)
}

fn times_of(row: &NamedRow) -> Option<[i64; 2]> {
    let [start_ns, end_ns] = [row.number("start")?, row.number("end")?];
    Stamp::new(start_ns, end_ns, None).map(|_| [start_ns, end_ns])
}

fn clue_of(table: &str, row: &NamedRow, job: &mut Job, collector: &mut Collector) -> Option<Clue> {
    let device = job.device(&row.number::<u32>("deviceId")?.to_string(), collector);
    let stream = || {
        row.number("streamId")
            .map(|number| Stream { device, number })
    };
    let event = || row.number("eventId");
    Some(match row.number("syncType") {
        _ if table == EVENT_RECORDS => Clue::Record {
            event: event()?,
            stream: stream()?,
        },
        Some(EVENT_SYNC) => Clue::EventSync { event: event()? },
        Some(STREAM_WAIT) => Clue::StreamWait {
            event: event()?,
            stream: stream()?,
        },
        Some(STREAM_SYNC) => Clue::StreamSync(stream()?),
        Some(CONTEXT_SYNC) => Clue::DeviceSync(device),
        _ => return None,
    })
}

impl Reader<'_, '_> {
    /// Reads the waits of the processes that are known. Returns how many switches of threads came
    /// with no reason, and so could not be used.
    pub(super) fn read_waits(&mut self) -> io::Result<u64> {
        let database = self.database;
        for table in [EVENT_RECORDS, SYNCS] {
            database.each_row(table, |row| {
                let Some(job) = self.jobs.existing(&GlobalId::of(row).process()) else {
                    return Ok(());
                };
                match row
                    .number("correlationId")
                    .zip(clue_of(table, row, job, self.collector))
                {
                    Some((correlation, clue)) => job.add_clue(correlation, clue, self.collector),
                    None => Ok(()),
                }
            })?;
        }
        for table in OVERHEADS {
            database.each_row(table, |row| {
                let name = self.strings.text(row.number("nameId"), "value");
                let is_full =
                    name.is_some_and(|name| name.eq_ignore_ascii_case(Collector::FULL_QUEUE));
                let times_ns = times_of(row).filter(|_| is_full);
                self.add_to_thread(row, Name::UNKNOWN, times_ns, What::FullQueue)
            })?;
        }
        database.each_row("OSRT_API", |row| {
            let name = self
                .strings
                .text(row.number("nameId"), "value")
                .unwrap_or_default();
            let Some(kind) = kind_of(&name) else {
                return Ok(());
            };
            let name = self.collector.name(Site::named(&name));
            self.add_to_thread(row, name, times_of(row), What::Wait(kind))
        })?;
        self.read_scheduling()
    }

    /// A thread that is still running when it is switched out has been preempted, and waits for a
    /// core until it is switched in. Any other waits for something that the table does not name.
    fn read_scheduling(&mut self) -> io::Result<u64> {
        let database = self.database;
        let states = database.lookup("ENUM_SAMPLING_THREAD_STATE");
        let mut preempted_ns = FxHashMap::default();
        let mut unexplained = 0;
        database.each_row(SCHEDULING, |row| {
            let thread = GlobalId::of(row);
            let time_ns = row.number("start");
            let since_ns = preempted_ns.remove(&thread.0);
            if row.number("isSchedIn") == Some(1) {
                let times_ns = since_ns.zip(time_ns).map(<[i64; 2]>::from);
                let times_ns = times_ns
                    .filter(|[from_ns, to_ns]| Stamp::new(*from_ns, *to_ns, None).is_some());
                return self.add_to_thread(
                    row,
                    Name::UNKNOWN,
                    times_ns,
                    What::Wait(WaitKind::Core),
                );
            }
            match states.text(row.number("threadState"), "name").as_deref() {
                None | Some("Unknown") => unexplained += 1,
                Some("Running") if self.jobs.existing(&thread.process()).is_some() => {
                    preempted_ns.extend(time_ns.map(|time_ns| (thread.0, time_ns)));
                }
                Some(_) => {}
            }
            Ok(())
        })?;
        Ok(unexplained)
    }

    /// Adds an event to the row's thread, if it has times and its process is known.
    fn add_to_thread(
        &mut self,
        row: &NamedRow,
        name: Name,
        times_ns: Option<[i64; 2]>,
        what: What,
    ) -> io::Result<()> {
        let thread = GlobalId::of(row);
        let Some((job, [start_ns, end_ns])) = self.jobs.existing(&thread.process()).zip(times_ns)
        else {
            return Ok(());
        };
        let event = Event {
            name,
            start_ns,
            end_ns,
            what,
        };
        job.add_event(Some(thread.tid()), event, self.collector)
    }
}
