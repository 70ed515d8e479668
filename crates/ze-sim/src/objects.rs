//! Keeps every live object by its handle, so that a stale handle, or one of another kind, is an
//! error and not a crash.

use std::any::Any;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use lanescope_level_zero::*;
use rustc_hash::FxHashMap;

use crate::{Result, require};

pub static LIVE: LazyLock<RwLock<FxHashMap<usize, Arc<dyn Any + Send + Sync>>>> =
    LazyLock::new(RwLock::default);

/// Registers an object. Its handle is its address, so handles are reused as a real driver's are.
pub fn add<T: Any + Send + Sync>(object: Arc<T>) -> usize {
    let handle = Arc::as_ptr(&object).addr();
    LIVE.write()
        .unwrap_or_else(PoisonError::into_inner)
        .insert(handle, object);
    handle
}

pub fn get<T: Any + Send + Sync>(handle: usize) -> Result<Arc<T>> {
    require(handle != 0, ZE_RESULT_ERROR_INVALID_NULL_HANDLE)?;
    let object = LIVE
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .get(&handle)
        .cloned();
    object
        .and_then(|object| object.downcast().ok())
        .ok_or(ZE_RESULT_ERROR_INVALID_ARGUMENT)
}

/// Looks up a handle that may be null.
pub fn optional<T: Any + Send + Sync>(handle: usize) -> Result<Option<Arc<T>>> {
    (handle != 0).then(|| get(handle)).transpose()
}

pub fn all<T: Any + Send + Sync>() -> Vec<Arc<T>> {
    let live = LIVE.read().unwrap_or_else(PoisonError::into_inner);
    // Others are not cloned, even briefly, since a module's count of references says whether it is
    // in use.
    live.values()
        .filter(|object| (***object).is::<T>())
        .filter_map(|object| object.clone().downcast().ok())
        .collect()
}

pub fn remove<T: Any + Send + Sync>(handle: usize) -> Result {
    remove_unless(handle, |_: &Arc<T>| false)
}

pub fn remove_unless<T: Any + Send + Sync>(
    handle: usize,
    is_in_use: impl FnOnce(&Arc<T>) -> bool,
) -> Result {
    let object = get::<T>(handle)?;
    require(!is_in_use(&object), ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE)?;
    LIVE.write()
        .unwrap_or_else(PoisonError::into_inner)
        .remove(&handle);
    Ok(())
}
