//! A shared handle, which is released before anything that it depends on.

use std::sync::Arc;

use super::{Api, Result};

pub type Release<H> = Box<dyn Fn(&Api, H) -> Result<()> + Send + Sync>;

pub struct Handle<H: Copy> {
    pub api: Api,
    pub raw: H,
    release: Option<Release<H>>,
    _parents: Box<dyn Send + Sync>,
}

impl<H: Copy> Handle<H> {
    /// Wraps a handle that somebody else releases, or nobody. `parents` are kept alive as long as
    /// it.
    pub fn borrowed(api: &Api, raw: H, parents: impl Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            api: api.clone(),
            raw,
            release: None,
            _parents: Box::new(parents),
        })
    }

    /// Wraps a handle that `release` is called on when the last clone is dropped, before `parents`
    /// are.
    pub fn owned(
        api: &Api,
        raw: H,
        parents: impl Send + Sync + 'static,
        release: impl Fn(&Api, H) -> Result<()> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let release: Option<Release<H>> = Some(Box::new(release));
        Arc::new(Self {
            api: api.clone(),
            raw,
            release,
            _parents: Box::new(parents),
        })
    }
}

impl<H: Copy> Drop for Handle<H> {
    fn drop(&mut self) {
        // Nothing can be done about a handle that the driver will not take back.
        let _ = self
            .release
            .as_ref()
            .map(|release| release(&self.api, self.raw));
    }
}

/// Gives each type, whose `handle` field is an `Arc<Handle>`, its `raw` method and a `Debug` that
/// shows it.
macro_rules! raw_handles {
    ($($name:ident: $type:ty),* $(,)?) => {$(
        impl $name {
            /// The C handle, which is valid while this lives.
            pub fn raw(&self) -> $type {
                self.handle.raw
            }

            #[allow(dead_code)]
            pub(super) fn api(&self) -> &$crate::zet::Api {
                &self.handle.api
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                write!(out, "{}({:#x})", stringify!($name), self.raw().0)
            }
        }
    )*};
}
pub(super) use raw_handles;
