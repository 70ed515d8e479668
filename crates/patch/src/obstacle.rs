//! The reasons for which a binary or a function is left as it is.

/// Why a whole binary is left out. Each message completes "cannot patch PATH: ".
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Unreadable(#[from] lanescope_symbols::Error),
    #[error("it is built for another processor than x86-64")]
    Foreign,
    #[error("it is neither a program nor a shared library")]
    NotLoadable,
    #[error("it is linked statically, so it cannot load the agent")]
    Static,
    #[error("it is built for another C library than glibc")]
    OtherLibc,
    #[error("it is part of the C runtime, on which the agent itself runs")]
    CRuntime,
    #[error("it holds {0}, whose runtime finds its way through the stack by return addresses")]
    WalksItsStack(&'static str),
    #[error("it is built with -pg, whose profile would lose its callers")]
    Profiled,
    #[error("it has no file to read its symbols from")]
    NoFile,
    #[error("it has been instrumented already")]
    Instrumented,
}

impl From<object::Error> for Refusal {
    fn from(error: object::Error) -> Self {
        Self::Unreadable(error.into())
    }
}

impl Refusal {
    pub fn fix(&self) -> &'static str {
        match self {
            Self::Static => "link it dynamically (without -static)",
            Self::Instrumented => "start from the original file",
            Self::Profiled => "build it without -pg",
            Self::NoFile => {
                "keep its file in place while it is loaded, or rewrite it with `lanescope instrument`"
            }
            Self::CRuntime | Self::WalksItsStack(_) => "use `lanescope record --sample` for it",
            _ => "give a whole 64-bit x86-64 program or shared library, built for glibc",
        }
    }
}

/// Why a function is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("it is smaller than the limit that was asked for")]
    BelowLimit,
    #[error("it is start-up code, or a part of another function")]
    NoFunction,
    #[error("it is part of a sanitizer")]
    Sanitizer,
    #[error("it calls the hooks of -finstrument-functions, which record it")]
    HasHooks,
    #[error("its symbol does not say where it ends")]
    NoSize,
    #[error("it holds bytes that are no instructions")]
    Undecodable,
    #[error("it is too short for a jump, with no padding near it")]
    TooShort,
    #[error("a jump or a return leads into its first bytes")]
    EnteredEarly,
    #[error("its first instructions cannot be moved")]
    Immovable,
    #[error("it uses its own return address")]
    UsesReturnAddress,
    #[error("it passes its return address on to a function that uses it, such as dlsym")]
    PassesReturnAddress,
    #[error("its code in memory differs from the file's")]
    Changed,
}

impl Obstacle {
    /// Whether calls that the user asked for go unrecorded.
    pub fn is_loss(self) -> bool {
        !matches!(
            self,
            Self::BelowLimit | Self::NoFunction | Self::Sanitizer | Self::HasHooks
        )
    }
}
