//! The process's native code: which module an address lies in, the sites that stand for addresses, and the
//! stacks that lead to them.

pub mod callers;
pub mod memory;
pub mod modules;
mod unwind_tables;
pub mod walker;

use lanescope_format::record::code::{self, CodeAddress};
use lanescope_format::record::{SiteId, SiteKind};

use self::modules::Modules;
use crate::core::recorder;

/// A new site for the function that begins at `address`, in a module that [`modules::refresh`] has seen. It gets
/// its file and line when the run ends. Safe in a signal handler.
pub fn define_function(address: usize, symbol: &[u8]) -> Option<SiteId> {
    recorder::may_define().then_some(())?;
    modules::with(|modules| {
        let (place, mut room) = (modules.locate(address), [0; 16]);
        place
            .and_then(|place| modules.get(place.module))
            .inspect(|module| module.define());
        recorder::define_function(symbol, code::pack_into(place.as_slice(), &mut room))
    })
}

/// Not for signal handlers.
pub fn define(
    modules: &Modules,
    kind: SiteKind,
    name: &[u8],
    addresses: &[CodeAddress],
) -> Option<SiteId> {
    addresses
        .iter()
        .filter_map(|address| modules.get(address.module))
        .for_each(modules::Module::define);
    recorder::define_code(kind, name, &code::pack(addresses))
}
