use std::sync::{Arc, Mutex};
use std::time::Duration;

use lanescope_level_zero::zet::*;
use lanescope_level_zero::*;

use crate::rig::{Loader, on};

const BOTH: &[Loader] = &[Loader::Old, Loader::New];
const ENABLED: (&str, &str) = ("ZET_ENABLE_PROGRAM_DEBUGGING", "1");
const PATIENCE: Duration = Duration::from_secs(30);
const GENERAL_REGISTERS: u32 = 1;

/// Dropping the events acknowledges them.
fn wait_for<T>(session: &DebugSession, pick: impl Fn(Happening) -> Option<T>) -> T {
    std::iter::repeat_with(|| session.next_event(PATIENCE).unwrap().unwrap().happening())
        .find_map(pick)
        .unwrap()
}

#[test]
fn the_api_tracer_sees_both_sides_while_enabled() {
    on(BOTH, &[("ZET_ENABLE_API_TRACING_EXP", "1")], |rig| {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        let observer = move |call: Call| {
            *call.note = if call.result.is_none() {
                42
            } else {
                *call.note + 1
            };
            log.lock()
                .unwrap()
                .push((call.function, call.result, *call.note));
        };
        let mut tracer = rig.context.api_tracer(observer).unwrap();
        rig.device.name().unwrap();
        tracer.set_enabled(true).unwrap();
        rig.device.name().unwrap();
        drop(tracer);
        rig.device.name().unwrap();
        let function = "zeDeviceGetProperties";
        assert_eq!(
            *seen.lock().unwrap(),
            [
                (function, None, 42),
                (function, Some(ZE_RESULT_SUCCESS), 43)
            ]
        );
        assert_eq!(Arc::strong_count(&seen), 1);
    });
}

#[test]
fn modules_give_debug_info_and_kernels_profile_info() {
    on(BOTH, &[], |rig| {
        let module = rig
            .context
            .module(&rig.device, b"\x7fELF and so on", "-zet-profile-flags 0x2")
            .unwrap();
        assert_eq!(module.debug_info().unwrap(), b"\x7fELF and so on");
        let kernel = module.kernel("work").unwrap();
        drop(module);
        assert_eq!(
            kernel.profile_info().unwrap().flags,
            ZET_PROFILE_FLAG_FREE_REGISTER_INFO
        );
        assert!(!rig.device.can_attach().unwrap());
    });
}

#[test]
fn a_session_hears_of_modules_and_of_idle_threads() {
    on(BOTH, &[ENABLED], |rig| {
        assert!(rig.device.can_attach().unwrap());
        let session = rig.device.attach(std::process::id()).unwrap();
        assert!(session.next_event(Duration::ZERO).unwrap().is_none());
        let module = rig.context.module(&rig.device, b"file", "").unwrap();
        let mut event = session.next_event(PATIENCE).unwrap().unwrap();
        let Happening::ModuleLoad { elf, load } = event.happening() else {
            panic!("{:?}", event.happening())
        };
        assert!(event.needs_acknowledging());
        event.acknowledge().unwrap();
        drop(event);

        let mut bytes = [0; 4];
        session
            .read_memory(Thread::ALL, MemorySpace::Elf, elf.start, &mut bytes)
            .unwrap();
        assert_eq!(&bytes, b"file");
        // SAFETY: that is the module's code, which nothing runs.
        unsafe { session.write_memory(Thread::ALL, MemorySpace::Default, load, b"trap") }.unwrap();
        session
            .read_memory(Thread::ALL, MemorySpace::Default, load, &mut bytes)
            .unwrap();
        assert_eq!(&bytes, b"trap");

        session.interrupt(Thread::ALL).unwrap();
        assert_eq!(
            wait_for(&session, Some),
            Happening::ThreadUnavailable(Thread::ALL)
        );
        drop(module);
        assert_eq!(
            wait_for(&session, Some),
            Happening::ModuleUnload { elf, load }
        );

        assert!(rig.device.attach(std::process::id()).is_err());
        drop(session);
        rig.device.attach(std::process::id()).unwrap();
    });
}

#[test]
fn a_stray_access_has_an_address() {
    on(
        BOTH,
        &[ENABLED, ("ZE_SIM", "stray_access=bad,fault_address=0x7000")],
        |rig| {
            let session = rig.device.attach(std::process::id()).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| rig.try_launch(&rig.list(), "bad", 1));
                let fault = |happening| {
                    if let Happening::PageFault { address, .. } = happening {
                        Some(address)
                    } else {
                        None
                    }
                };
                assert_eq!(wait_for(&session, fault), 0x7000);
            });
        },
    );
}

#[test]
fn a_fault_stops_a_thread_until_it_is_resumed() {
    on(BOTH, &[ENABLED, ("ZE_SIM", "page_fault=bad")], |rig| {
        let session = rig.device.attach(std::process::id()).unwrap();
        std::thread::scope(|scope| {
            let program = scope.spawn(|| rig.try_launch(&rig.list(), "bad", 1));
            let thread = wait_for(&session, |happening| {
                if let Happening::ThreadStopped(happening) = happening {
                    Some(happening)
                } else {
                    None
                }
            });
            assert_eq!(thread.to_string(), "0.1.2.3");

            assert_eq!(
                session
                    .read_registers(thread, GENERAL_REGISTERS, 2..4)
                    .unwrap(),
                [[2; 32], [3; 32]].concat()
            );
            session
                .write_registers(thread, GENERAL_REGISTERS, 3, &[9; 32])
                .unwrap();
            assert_eq!(
                session
                    .read_registers(thread, GENERAL_REGISTERS, 3..4)
                    .unwrap(),
                [9; 32]
            );
            assert!(matches!(
                session.write_registers(thread, GENERAL_REGISTERS, 0, &[0; 5]),
                Err(Error::Invalid(_))
            ));
            match session.register_sets(thread) {
                Err(error) => assert_eq!(
                    error,
                    Error::Missing("zetDebugGetThreadRegisterSetProperties")
                ),
                sets => assert_eq!(sets, rig.device.register_sets()),
            }

            assert!(!program.is_finished());
            session.resume(thread).unwrap();
            assert_eq!(program.join().unwrap(), ZE_RESULT_ERROR_DEVICE_LOST);
        });
    });
}
