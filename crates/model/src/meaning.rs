//! Hands a site to `lanescope_knowledge`, which says what its name means.

use lanescope_knowledge::functions::KnownFunction;
use lanescope_knowledge::kernels::Kernel;
use lanescope_knowledge::role::SpanName;

use crate::{Site, SpanKind};

impl Site {
    /// The site as the name of a span of this kind.
    pub fn span_name(&self, kind: SpanKind) -> SpanName<'_> {
        match kind {
            SpanKind::Python => SpanName::Python {
                name: &self.name,
                file: self.file.as_deref().unwrap_or_default(),
                is_library: self.is_library,
            },
            SpanKind::Native => SpanName::Native(&self.name),
            SpanKind::Api => SpanName::Api(&self.name),
            SpanKind::Marker | SpanKind::Operator => SpanName::Annotation(&self.name),
        }
    }

    /// Whether the site is a Python function that implements a known feature of a library.
    pub fn is_known_feature(&self) -> bool {
        let file = self.file.as_deref().unwrap_or_default();
        KnownFunction::find_feature(file.as_bytes(), self.name.as_bytes()).is_some()
    }

    /// The site as the name of a kernel.
    pub fn kernel(&self) -> Kernel<'_> {
        Kernel {
            name: &self.name,
            group: self.domain.as_deref(),
            operation: self.category.as_deref(),
        }
    }
}
