//! Graphs, which capture what is appended to an immediate list, events and all, and replay it.
//!
//! As in Intel's driver, the experimental functions that came first are the standard ones with
//! their parameters in another order, and can only be looked up by name.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use lanescope_level_zero::*;

use crate::engine::Action;
use crate::list::{Command, Events, List};
use crate::memory::Context;
use crate::{Result, implement, lock, objects, out, require, tables};

#[derive(Default)]
pub struct Graph {
    pub commands: Mutex<Vec<Command>>,
}

struct ExecutableGraph(Vec<Command>);

fn begin_capture(list: ze_command_list_handle_t, graph: Arc<Graph>) -> Result {
    let list = List::get(list)?;
    list.immediate_queue()?;
    let mut capture = lock(&list.capture);
    require(capture.is_none(), ZE_RESULT_ERROR_INVALID_ARGUMENT).map(|()| *capture = Some(graph))
}

implement! {
    zeGraphCreateExt(context, _, graph) {
        objects::get::<Context>(context.0)?;
        out(graph).map(|graph| graph.0 = objects::add(Arc::new(Graph::default())))
    }
    zeGraphDestroyExt(graph) { objects::remove::<Graph>(graph.0) }
    zeCommandListBeginGraphCaptureExt(list, _) { begin_capture(list, Arc::default()) }
    zeCommandListBeginCaptureIntoGraphExt(list, graph, _) { begin_capture(list, objects::get(graph.0)?) }
    zeCommandListIsGraphCaptureEnabledExt(list) {
        let is_capturing = lock(&List::get(list)?.capture).is_some();
        Err(if is_capturing { ZE_RESULT_QUERY_TRUE } else { ZE_RESULT_QUERY_FALSE })
    }
    zeCommandListEndGraphCaptureExt(list, _, graph) {
        let captured = lock(&List::get(list)?.capture).take().ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        out(graph).map(|graph| graph.0 = objects::add(captured))
    }
    zeGraphInstantiateExt(graph, _, executable) {
        let commands = lock(&objects::get::<Graph>(graph.0)?.commands).clone();
        out(executable).map(|executable| executable.0 = objects::add(Arc::new(ExecutableGraph(commands))))
    }
    zeExecutableGraphDestroyExt(graph) { objects::remove::<ExecutableGraph>(graph.0) }
    zeCommandListAppendGraphExt(list, graph, _, signal, count, waits) {
        let list = List::get(list)?;
        let graph = objects::get::<ExecutableGraph>(graph.0)?;
        list.append(Action::Nothing, Events(ze_event_handle_t::NULL, count, waits))?;
        graph.0.iter().try_for_each(|command| list.append_command(command.clone()))?;
        list.append(Action::Nothing, Events(signal, 0, null_mut()))
    }
}

/// Returns the experimental function of this name.
pub fn experimental(name: &[u8]) -> Option<*mut c_void> {
    Some(match name {
        b"zeGraphCreateExp" => create as _,
        b"zeGraphDestroyExp" => tables::zeGraphDestroyExt::entry as _,
        b"zeCommandListBeginGraphCaptureExp" => {
            tables::zeCommandListBeginGraphCaptureExt::entry as _
        }
        b"zeCommandListBeginCaptureIntoGraphExp" => {
            tables::zeCommandListBeginCaptureIntoGraphExt::entry as _
        }
        b"zeCommandListIsGraphCaptureEnabledExp" => is_capturing as _,
        b"zeCommandListEndGraphCaptureExp" => end_capture as _,
        b"zeCommandListInstantiateGraphExp" => instantiate as _,
        b"zeExecutableGraphDestroyExp" => tables::zeExecutableGraphDestroyExt::entry as _,
        b"zeCommandListAppendGraphExp" => tables::zeCommandListAppendGraphExt::entry as _,
        _ => return None,
    })
}

extern "C" fn create(
    context: ze_context_handle_t,
    graph: *mut ze_graph_handle_t,
    next: *const c_void,
) -> ze_result_t {
    tables::zeGraphCreateExt::entry(context, next, graph)
}

extern "C" fn is_capturing(list: ze_command_list_handle_t) -> ze_result_t {
    match tables::zeCommandListIsGraphCaptureEnabledExt::entry(list) {
        ZE_RESULT_QUERY_TRUE => 0x7fff_0000,
        ZE_RESULT_QUERY_FALSE => 0x7fff_0001,
        error => error,
    }
}

extern "C" fn end_capture(
    list: ze_command_list_handle_t,
    graph: *mut ze_graph_handle_t,
    next: *const c_void,
) -> ze_result_t {
    tables::zeCommandListEndGraphCaptureExt::entry(list, next, graph)
}

extern "C" fn instantiate(
    graph: ze_graph_handle_t,
    executable: *mut ze_executable_graph_handle_t,
    next: *const c_void,
) -> ze_result_t {
    tables::zeGraphInstantiateExt::entry(graph, next, executable)
}
