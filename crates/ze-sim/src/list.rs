//! Queues and command lists, and the rules for using them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use lanescope_level_zero::*;

use crate::device::{COMPUTE_GROUP, Device, QUEUES_PER_GROUP};
use crate::engine::{Action, Engine, Task};
use crate::event::{Event, Fence};
use crate::graph::Graph;
use crate::memory::Context;
use crate::{Result, array, at, clock, debug, implement, lock, objects, out, require};

pub struct Queue {
    context: Arc<Context>,
    device: Arc<Device>,
    ordinal: u32,
    is_synchronous: bool,
    engine: Arc<Engine>,
}

pub struct List {
    pub context: Arc<Context>,
    pub device: Arc<Device>,
    ordinal: u32,
    is_in_order: bool,
    /// The queue of an immediate list.
    queue: Option<Queue>,
    contents: Mutex<Contents>,
    /// The graph that takes what is appended, in the place of the queue.
    pub capture: Mutex<Option<Arc<Graph>>>,
}

#[derive(Default)]
struct Contents {
    commands: Vec<Command>,
    is_closed: bool,
    /// The engine on which the list last ran, and the number of its last task there.
    last_run: Option<(Arc<Engine>, u64)>,
}

#[derive(Clone)]
pub struct Command {
    action: Action,
    waits: Vec<Arc<Event>>,
    signal: Option<Arc<Event>>,
}

/// The last three parameters of most appends.
pub struct Events(pub ze_event_handle_t, pub u32, pub *mut ze_event_handle_t);

impl Events {
    pub const NONE: Self = Self(ze_event_handle_t::NULL, 0, std::ptr::null_mut());
}

impl Command {
    fn into_task(self, submit_ns: i64) -> Task {
        let waits = self.waits.iter().map(|event| event.signal()).collect();
        Task {
            action: self.action,
            waits,
            signal: self.signal.map(|event| event.next_signal()),
            submit_ns,
        }
    }
}

impl Queue {
    fn new(
        context: ze_context_handle_t,
        device: ze_device_handle_t,
        descriptor: &ze_command_queue_desc_t,
    ) -> Result<Self> {
        let context = objects::get(context.0)?;
        let device = objects::get::<Device>(device.0)?;
        let ze_command_queue_desc_t {
            ordinal,
            index,
            mode,
            ..
        } = *descriptor;
        require(
            mode <= ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
            ZE_RESULT_ERROR_INVALID_ENUMERATION,
        )?;
        require(
            QUEUES_PER_GROUP
                .get(ordinal as usize)
                .is_some_and(|count| index < *count),
            ZE_RESULT_ERROR_INVALID_ARGUMENT,
        )?;
        let is_synchronous = mode == ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS;
        let engine = Engine::new(device.clone())?;
        debug::queue_made(&device);
        Ok(Self {
            context,
            device,
            ordinal,
            is_synchronous,
            engine,
        })
    }

    fn settle(&self) -> Result {
        if self.is_synchronous {
            self.engine.synchronize(u64::MAX)
        } else {
            Ok(())
        }
    }

    /// Submits the lists between `first` and `last`. Either every list is submitted, or none is.
    fn execute(
        &self,
        handles: &[ze_command_list_handle_t],
        first: Option<Task>,
        last: Option<Task>,
    ) -> Result {
        require(!handles.is_empty(), ZE_RESULT_ERROR_INVALID_SIZE)?;
        let lists = handles
            .iter()
            .map(|handle| objects::get::<List>(handle.0))
            .collect::<Result<Vec<_>>>()?;
        for list in &lists {
            require(
                list.queue.is_none() && list.ordinal == self.ordinal,
                ZE_RESULT_ERROR_INVALID_COMMAND_LIST_TYPE,
            )?;
            let is_here = Arc::ptr_eq(&list.context, &self.context)
                && Arc::ptr_eq(&list.device, &self.device);
            require(
                is_here && lock(&list.contents).is_closed,
                ZE_RESULT_ERROR_INVALID_ARGUMENT,
            )?;
        }
        let submit_ns = clock::now_ns();
        self.engine.submit(first)?;
        for list in lists {
            let mut contents = lock(&list.contents);
            let number = self.engine.submit(
                contents
                    .commands
                    .iter()
                    .map(|command| command.clone().into_task(submit_ns)),
            )?;
            contents.last_run = Some((self.engine.clone(), number));
        }
        self.engine.submit(last).and_then(|_| self.settle())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        debug::queue_gone(&self.device);
    }
}

impl List {
    pub fn get(handle: ze_command_list_handle_t) -> Result<Arc<Self>> {
        objects::get(handle.0)
    }

    pub fn check_computes(&self) -> Result {
        require(
            self.ordinal == COMPUTE_GROUP,
            ZE_RESULT_ERROR_INVALID_COMMAND_LIST_TYPE,
        )
    }

    pub fn event(&self, handle: ze_event_handle_t) -> Result<Arc<Event>> {
        let event = objects::get::<Event>(handle.0)?;
        require(
            event.is_in(&self.context),
            ZE_RESULT_ERROR_INVALID_SYNCHRONIZATION_OBJECT,
        )
        .map(|()| event)
    }

    fn command(&self, action: Action, Events(signal, count, waits): Events) -> Result<Command> {
        let signal = (signal != ze_event_handle_t::NULL)
            .then(|| self.event(signal))
            .transpose()?;
        let needs_order = signal
            .as_ref()
            .is_some_and(|event| event.is_counter_based());
        require(
            self.is_in_order || !needs_order,
            ZE_RESULT_ERROR_INVALID_ARGUMENT,
        )?;
        let waits = array(waits, count as usize).or(Err(ZE_RESULT_ERROR_INVALID_SIZE))?;
        Ok(Command {
            action,
            signal,
            waits: waits
                .iter()
                .map(|event| self.event(*event))
                .collect::<Result<_>>()?,
        })
    }

    pub fn append(&self, action: Action, events: Events) -> Result {
        self.append_command(self.command(action, events)?)
    }

    pub fn append_command(&self, command: Command) -> Result {
        if let Some(graph) = &*lock(&self.capture) {
            lock(&graph.commands).push(command);
            return Ok(());
        }
        let is_in_order = self.is_in_order && self.queue.is_some();
        command
            .signal
            .iter()
            .for_each(|event| event.is_in_order.store(is_in_order, Relaxed));
        if let Some(queue) = &self.queue {
            return queue
                .engine
                .submit([command.into_task(clock::now_ns())])
                .and_then(|_| queue.settle());
        }
        let mut contents = lock(&self.contents);
        require(!contents.is_closed, ZE_RESULT_ERROR_INVALID_ARGUMENT)
            .map(|()| contents.commands.push(command))
    }

    fn is_running(&self) -> bool {
        let last_run = &lock(&self.contents).last_run;
        // A real driver knows a moment later than the program's last event does, and forgives that.
        last_run.as_ref().is_some_and(|(engine, number)| {
            clock::wait(1_000_000, || engine.check_finished(*number)) == Err(ZE_RESULT_NOT_READY)
        })
    }

    pub fn immediate_queue(&self) -> Result<&Queue> {
        self.queue.as_ref().ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)
    }
}

implement! {
    zeCommandQueueCreate(context, device, descriptor, handle) {
        let queue = Arc::new(Queue::new(context, device, at(descriptor)?)?);
        let handle = out(handle)?;
        handle.0 = *queue.engine.handle.get_or_init(|| objects::add(queue.clone()));
        Ok(())
    }
    zeCommandQueueDestroy(queue) { objects::remove::<Queue>(queue.0) }
    zeCommandQueueSynchronize(queue, timeout_ns) {
        objects::get::<Queue>(queue.0)?.engine.synchronize(timeout_ns)
    }
    zeCommandQueueExecuteCommandLists(queue, count, lists, fence) {
        let queue = objects::get::<Queue>(queue.0)?;
        let fence = objects::optional::<Fence>(fence.0)?;
        let is_its_own = fence.as_ref().is_none_or(|fence| Arc::ptr_eq(&fence.queue, &queue));
        require(is_its_own, ZE_RESULT_ERROR_INVALID_SYNCHRONIZATION_OBJECT)?;
        let last = fence.map(|fence| Task {
            action: Action::Nothing,
            waits: Vec::new(),
            signal: Some(fence.signal.clone()),
            submit_ns: 0,
        });
        queue.execute(array(lists, count as usize)?, None, last)
    }

    zeCommandListCreate(context, device, descriptor, list) {
        let context = objects::get(context.0)?;
        let device = objects::get(device.0)?;
        let ze_command_list_desc_t { commandQueueGroupOrdinal: ordinal, flags, .. } = *at(descriptor)?;
        require((ordinal as usize) < QUEUES_PER_GROUP.len(), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        let is_in_order = flags & ZE_COMMAND_LIST_FLAG_IN_ORDER != 0;
        let made = List { context, device, ordinal, is_in_order, queue: None, contents: Mutex::default(), capture: Mutex::default() };
        out(list).map(|list| list.0 = objects::add(Arc::new(made)))
    }
    zeCommandListCreateImmediate(context, device, descriptor, list) {
        let queue = Queue::new(context, device, at(descriptor)?)?;
        let list = out(list)?;
        let context = queue.context.clone();
        let device = queue.device.clone();
        let engine = queue.engine.clone();
        let ordinal = queue.ordinal;
        let is_in_order = at(descriptor)?.flags & ZE_COMMAND_QUEUE_FLAG_IN_ORDER != 0;
        let made =
            List { context, device, ordinal, is_in_order, queue: Some(queue), contents: Mutex::default(), capture: Mutex::default() };
        list.0 = *engine.handle.get_or_init(|| objects::add(Arc::new(made)));
        Ok(())
    }
    zeCommandListDestroy(handle) {
        // As Intel's does, an immediate list lets its work end.
        List::get(handle)?.queue.iter().for_each(|queue| _ = queue.engine.synchronize(1_000_000_000));
        objects::remove_unless::<List>(handle.0, |list| list.is_running())
    }
    zeCommandListClose(list) { List::get(list).map(|list| lock(&list.contents).is_closed = true) }
    zeCommandListReset(list) {
        let list = List::get(list)?;
        require(!list.is_running(), ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE)
            .map(|()| *lock(&list.contents) = Contents::default())
    }
    zeCommandListHostSynchronize(list, timeout_ns) {
        List::get(list)?.immediate_queue()?.engine.synchronize(timeout_ns)
    }
    zeCommandListImmediateAppendCommandListsExp(list, count, lists, signal, wait_count, waits) {
        let list = List::get(list)?;
        let first =
            list.command(Action::Nothing, Events(ze_event_handle_t::NULL, wait_count, waits))?.into_task(0);
        let last = list.command(Action::Nothing, Events(signal, 0, waits))?.into_task(0);
        list.immediate_queue()?.execute(array(lists, count as usize)?, Some(first), Some(last))
    }
    zeCommandListIsImmediate(list, answer) {
        *out(answer)? = List::get(list)?.queue.is_some().into();
        Ok(())
    }
    zeCommandListGetOrdinal(list, ordinal) {
        *out(ordinal)? = List::get(list)?.ordinal;
        Ok(())
    }
    zeCommandListGetContextHandle(list, context) {
        out(context)?.0 = Arc::as_ptr(&List::get(list)?.context).addr();
        Ok(())
    }
    zeCommandListGetDeviceHandle(list, device) {
        out(device)?.0 = Arc::as_ptr(&List::get(list)?.device).addr();
        Ok(())
    }
}
