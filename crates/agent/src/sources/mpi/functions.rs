//! The MPI functions that are recorded, each with its parameters. All take integers and pointers
//! alone, so one body serves them all, and finds each argument by its name here.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;

use lanescope_format::record::mpi::Operation;

use super::call::Call;
use crate::core::recorder::StoredSite;

pub struct Function {
    pub original: AtomicUsize,
    pub site: StoredSite,
}

/// What the agent must do about a function's calls.
#[derive(Clone, Copy)]
pub enum Kind {
    /// The call gets only a span.
    Plain,
    Init,
    Finalize,
    /// The call sends if it has a `dest`, and receives if it has a `source`.
    Message,
    /// The call makes a persistent request, which `Start` activates.
    Persistent,
    Collective(Operation),
    Start,
    /// The call completes the requests that its `flag`, `index` or `indices` name, or else all of
    /// them.
    Complete,
    Cancel,
    FreeRequest,
    Create,
    /// The call duplicates a communicator. The new one may not be asked anything yet.
    Duplicate,
    Free,
}

macro_rules! parameters {
    ($($name:ident)*) => {
        /// A parameter, named as in the standard. A buffer for both directions counts as the one to
        /// send, and single letters stand for parameters that the agent does not read.
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[expect(non_camel_case_types)]
        pub enum Parameter { $($name),* }
    };
}

parameters! {
    sendbuf sendcount sendcounts sdispls sendtype sendtypes dest sendtag
    recvbuf recvcount recvcounts rdispls recvtype recvtypes source recvtag
    op root comm newcomm freed count request status flag index outcount indices
    a b c d e f g h i j k l m
}

pub type Visit<'a> = &'a mut dyn FnMut(&'static str, &'static Function, *const ());

macro_rules! wrapper {
    ($visit:ident, $name:expr, $kind:expr, $is_large:literal, $($parameter:ident)*) => {{
        static FUNCTION: Function = Function { original: AtomicUsize::new(0), site: StoredSite::new() };
        /// # Safety
        /// The arguments must be valid for the MPI function.
        unsafe extern "C-unwind" fn wrapper($($parameter: usize),*) -> c_int {
            let parameters = &[$(Parameter::$parameter),*];
            let values = &[$($parameter),*];
            // SAFETY: these are the program's own arguments, in the order of `parameters`.
            unsafe { Call::new($kind, $is_large, parameters, values).run(&FUNCTION, $name) }
        }
        $visit($name, &FUNCTION, wrapper as *const ());
    }};
}

macro_rules! plain {
    ($visit:ident; $($kind:expr => $($name:ident)+: $parameters:tt;)*) => {
        $($(plain!(@one $visit, $name, $kind, $parameters);)+)*
    };
    (@one $visit:ident, $name:ident, $kind:expr, {$($parameter:ident)*}) => {
        wrapper!($visit, concat!("MPI_", stringify!($name)), $kind, false, $($parameter)*)
    };
}

/// Defines the wrappers of functions that also have a form that ends in `_c`, whose counts are 64
/// bits wide.
macro_rules! with_counts {
    ($visit:ident; $($kind:expr => $($name:ident [$($last:ident)?])+: $parameters:tt;)*) => {
        $($(with_counts!(@one $visit, $name, $kind, $parameters $($last)?);)+)*
    };
    (@one $visit:ident, $name:ident, $kind:expr, {$($parameter:ident)*} $($last:ident)?) => {
        wrapper!($visit, concat!("MPI_", stringify!($name)), $kind, false, $($parameter)* $($last)?);
        wrapper!($visit, concat!("MPI_", stringify!($name), "_c"), $kind, true, $($parameter)* $($last)?);
    };
}

/// Visits the name, the state and the wrapper of each function.
pub fn each(visit: Visit) {
    use Kind::*;
    use Operation as Op;
    with_counts! { visit;
        Message => Send[] Bsend[] Rsend[] Ssend[] Isend[request] Ibsend[request] Irsend[request] Issend[request]:
            {sendbuf sendcount sendtype dest sendtag comm};
        Message => Recv[status] Irecv[request]: {recvbuf recvcount recvtype source recvtag comm};
        Message => Sendrecv[status] Isendrecv[request]:
            {sendbuf sendcount sendtype dest sendtag recvbuf recvcount recvtype source recvtag comm};
        Message => Sendrecv_replace[status] Isendrecv_replace[request]:
            {sendbuf sendcount sendtype dest sendtag source recvtag comm};
        Persistent => Send_init[request] Bsend_init[request] Rsend_init[request] Ssend_init[request]:
            {sendbuf sendcount sendtype dest sendtag comm};
        Persistent => Recv_init[request]: {recvbuf recvcount recvtype source recvtag comm};
        Plain => Mrecv[] Imrecv[]: {a b c d e};
        Collective(Op::Broadcast) => Bcast[] Ibcast[request]: {sendbuf sendcount sendtype root comm};
        Collective(Op::Gather) => Gather[] Igather[request]:
            {sendbuf sendcount sendtype recvbuf recvcount recvtype root comm};
        Collective(Op::Gatherv) => Gatherv[] Igatherv[request]:
            {sendbuf sendcount sendtype recvbuf recvcounts rdispls recvtype root comm};
        Collective(Op::Scatter) => Scatter[] Iscatter[request]:
            {sendbuf sendcount sendtype recvbuf recvcount recvtype root comm};
        Collective(Op::Scatterv) => Scatterv[] Iscatterv[request]:
            {sendbuf sendcounts sdispls sendtype recvbuf recvcount recvtype root comm};
        Collective(Op::Allgather) => Allgather[] Iallgather[request]:
            {sendbuf sendcount sendtype recvbuf recvcount recvtype comm};
        Collective(Op::Allgatherv) => Allgatherv[] Iallgatherv[request]:
            {sendbuf sendcount sendtype recvbuf recvcounts rdispls recvtype comm};
        Collective(Op::Alltoall) => Alltoall[] Ialltoall[request]:
            {sendbuf sendcount sendtype recvbuf recvcount recvtype comm};
        Collective(Op::Alltoallv) => Alltoallv[] Ialltoallv[request]:
            {sendbuf sendcounts sdispls sendtype recvbuf recvcounts rdispls recvtype comm};
        Collective(Op::Alltoallw) => Alltoallw[] Ialltoallw[request]:
            {sendbuf sendcounts sdispls sendtypes recvbuf recvcounts rdispls recvtypes comm};
        Collective(Op::Reduce) => Reduce[] Ireduce[request]: {sendbuf recvbuf sendcount sendtype op root comm};
        Collective(Op::Allreduce) => Allreduce[] Iallreduce[request]: {sendbuf recvbuf sendcount sendtype op comm};
        Collective(Op::Scan) => Scan[] Iscan[request]: {sendbuf recvbuf sendcount sendtype op comm};
        Collective(Op::Exscan) => Exscan[] Iexscan[request]: {sendbuf recvbuf sendcount sendtype op comm};
        Collective(Op::ReduceScatter) => Reduce_scatter[] Ireduce_scatter[request]:
            {sendbuf recvbuf recvcounts recvtype op comm};
        Collective(Op::ReduceScatterBlock) => Reduce_scatter_block[] Ireduce_scatter_block[request]:
            {sendbuf recvbuf recvcount recvtype op comm};
        Plain => Neighbor_allgather[] Neighbor_alltoall[] Ineighbor_allgather[i] Ineighbor_alltoall[i]:
            {a b c d e f comm};
        Plain => Neighbor_allgatherv[] Ineighbor_allgatherv[i]: {a b c d e f g comm};
        Plain => Neighbor_alltoallv[] Neighbor_alltoallw[] Ineighbor_alltoallv[i] Ineighbor_alltoallw[i]:
            {a b c d e f g h comm};
        // From here on a row lists as many parameters as its longest function has. The others
        // ignore the rest.
        Plain => Put[] Get[] Accumulate[] Get_accumulate[] Rput[] Rget[] Raccumulate[] Rget_accumulate[]:
            {a b c d e f g h i j k l m};
        Plain => Win_create[] Win_allocate[] Win_allocate_shared[]: {a b c d e f};
        Plain => File_read[] File_read_all[] File_read_at[] File_read_at_all[] File_read_shared[] File_read_ordered[]
            File_write[] File_write_all[] File_write_at[] File_write_at_all[] File_write_shared[] File_write_ordered[]
            File_iread[] File_iread_all[] File_iread_at[] File_iread_at_all[] File_iread_shared[]
            File_iwrite[] File_iwrite_all[] File_iwrite_at[] File_iwrite_at_all[] File_iwrite_shared[]
            File_read_all_begin[] File_read_at_all_begin[] File_read_ordered_begin[]
            File_write_all_begin[] File_write_at_all_begin[] File_write_ordered_begin[]: {a b c d e f};
        Plain => Bcast_init[] Gather_init[] Gatherv_init[] Scatter_init[] Scatterv_init[] Allgather_init[]
            Allgatherv_init[] Alltoall_init[] Alltoallv_init[] Alltoallw_init[] Reduce_init[] Allreduce_init[]
            Scan_init[] Exscan_init[] Reduce_scatter_init[] Reduce_scatter_block_init[]: {a b c d e f g h i j k};
    }
    plain! { visit;
        Init => Init: {a b};
        Init => Init_thread: {a b c d};
        Finalize => Finalize: {};
        Plain => Abort: {comm a};
        Collective(Op::Barrier) => Barrier: {comm};
        Collective(Op::Barrier) => Ibarrier: {comm request};
        Plain => Probe: {source recvtag comm a};
        Plain => Iprobe: {source recvtag comm a b};
        // The message is matched here, and the receive that follows only copies it.
        Message => Mprobe: {source recvtag comm a status};
        Message => Improbe: {source recvtag comm flag a status};
        Start => Start: {request};
        Start => Startall: {count request};
        Complete => Wait: {request status};
        Complete => Waitall: {count request status};
        Complete => Waitany: {count request index status};
        Complete => Waitsome Testsome: {count request outcount indices status};
        Complete => Test: {request flag status};
        Complete => Testall: {count request flag status};
        Complete => Testany: {count request index flag status};
        Cancel => Cancel: {request};
        FreeRequest => Request_free: {request};
        Duplicate => Comm_dup: {comm newcomm};
        Duplicate => Comm_dup_with_info: {comm a newcomm};
        Duplicate => Comm_idup: {comm newcomm request};
        Duplicate => Comm_idup_with_info: {comm a newcomm request};
        Create => Comm_create Cart_sub Intercomm_merge: {comm a newcomm};
        Create => Comm_split: {comm a b newcomm};
        Create => Comm_split_type: {comm a b c newcomm};
        Create => Cart_create Graph_create Intercomm_create: {comm a b c d newcomm};
        Create => Dist_graph_create: {comm a b c d e f g newcomm};
        Create => Dist_graph_create_adjacent: {comm a b c d e f g h newcomm};
        // Not all of the old communicator takes part in these.
        Create => Comm_create_group: {a b c newcomm};
        Create => Comm_create_from_group: {a b c d newcomm};
        Free => Comm_free Comm_disconnect: {freed};
        // As above, these rows list as many parameters as their longest function has.
        Plain => Fetch_and_op Compare_and_swap: {a b c d e f g};
        Plain => Win_create_dynamic Win_free Win_fence Win_post Win_start Win_complete Win_wait Win_lock Win_unlock
            Win_lock_all Win_unlock_all Win_flush Win_flush_all Win_flush_local Win_flush_local_all Win_sync:
            {a b c d};
        Plain => File_open File_close File_delete File_sync File_set_size File_preallocate File_set_view
            File_read_all_end File_read_at_all_end File_read_ordered_end
            File_write_all_end File_write_at_all_end File_write_ordered_end: {a b c d e f};
        Plain => Barrier_init Psend_init Precv_init Pready Pready_range Pready_list Parrived: {a b c d e f g h i};
    }
}
