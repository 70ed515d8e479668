//! The process's native code: which module an address lies in, the sites that stand for addresses,
//! and the stacks that lead to them.

pub mod callers;
pub mod memory;
pub mod modules;
mod unwind_tables;
pub mod walker;

use lanescope_format::record::code::{self, CodeAddress};
use lanescope_format::record::{SiteId, SiteKind};

use self::modules::Modules;
use crate::core::recorder;

/// Saves a new site for the function that begins at `address`, in a module that
/// [`modules::refresh`] has seen. The site gets its file and line when the run ends. This is safe
/// in a signal handler.
pub fn define_function(address: usize, symbol: &[u8]) -> Option<SiteId> {
    recorder::may_define().then_some(())?;
    modules::with(|modules| {
        let place = modules.locate(address);
        let mut room = [0; 16];
        place
            .and_then(|place| modules.get(place.module))
            .inspect(|module| module.define());
        recorder::define_function(symbol, code::pack_into(place.as_slice(), &mut room))
    })
}

/// Returns the site of some addresses, and saves their modules first. This is not safe in a signal
/// handler.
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
