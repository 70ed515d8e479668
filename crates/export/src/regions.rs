//! Score-P's regions: each distinct name and place once, over all processes.

use std::borrow::Cow;
use std::sync::Arc;

use lanescope_knowledge::api::{Api, DataFlow};
use lanescope_model::{OpKind, Site, SiteCache, SiteRef, Sites, SpanKind};
use lanescope_otf2::codes::{paradigm, role};
use lanescope_otf2::meaning::Work;
use lanescope_spill::Interner;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Region {
    pub site: Arc<Site>,
    /// What the region was when it was first seen. A function may come as a call and as a marker.
    pub work: Work,
    pub symbol: Option<Box<str>>,
    pub is_library: bool,
}

impl Default for Region {
    fn default() -> Self {
        Self {
            site: Arc::default(),
            work: Work::Span(SpanKind::Marker),
            symbol: None,
            is_library: false,
        }
    }
}

#[derive(Default)]
pub struct Regions {
    numbered: Numbered,
    /// The region of each site, with the work that it was asked for.
    of_sites: SiteCache<(Work, u32)>,
}

type Numbered = Interner<(Arc<Site>, Option<OpKind>), Region>;

impl Regions {
    #[inline]
    pub fn of_site(&mut self, sites: &Sites, site: SiteRef, work: Work) -> u32 {
        match self.of_sites.get(sites, site, |site| {
            (work, number_in(&mut self.numbered, site, work))
        }) {
            (known_work, number) if known_work == work => number,
            _ => self.number(&sites[site], work),
        }
    }

    pub fn number(&mut self, site: &Site, work: Work) -> u32 {
        number_in(&mut self.numbered, site, work)
    }

    #[inline]
    pub fn get(&self, number: u32) -> Cow<'_, Region> {
        self.numbered.get(number)
    }

    /// Gives the regions in the order of their numbers.
    pub fn iter(&self) -> impl Iterator<Item = Cow<'_, Region>> {
        self.numbered.iter()
    }

    /// Fails if a name could not be kept. Call it after the last use.
    pub fn check(&self) -> anyhow::Result<()> {
        Ok(self.numbered.check()?)
    }
}

fn number_in(table: &mut Numbered, site: &Site, work: Work) -> u32 {
    let shared = Arc::new(Site {
        symbol: None,
        is_library: false,
        ..site.clone()
    });
    let op_kind = if let Work::Op(kind) = work {
        Some(kind)
    } else {
        None
    };
    let texts = [&site.symbol, &site.file, &site.domain, &site.category]
        .into_iter()
        .flatten();
    let text_bytes = texts.chain([&site.name]).map(|text| text.len()).sum();
    table.number((shared, op_kind), text_bytes, |(shared, _)| Region {
        site: shared.clone(),
        work,
        symbol: site.symbol.clone(),
        is_library: site.is_library,
    })
}

impl Region {
    pub fn canonical_name(&self) -> &str {
        self.symbol.as_deref().unwrap_or(&self.site.name)
    }

    pub fn group(&self) -> Option<&str> {
        let is_users = matches!(self.work, Work::Span(SpanKind::Python | SpanKind::Marker));
        let prefix = self.site.name.split_once(':').map(|(prefix, _)| prefix);
        self.site.domain.as_deref().or(prefix).filter(|_| is_users)
    }

    pub fn paradigm_and_role(&self) -> (u8, u8) {
        match self.work {
            Work::Span(SpanKind::Python | SpanKind::Marker | SpanKind::Operator) => {
                (paradigm::USER, role::FUNCTION)
            }
            Work::Span(SpanKind::Native) => (paradigm::COMPILER, role::FUNCTION),
            Work::Span(SpanKind::Api) => of_api_function(&self.site.name),
            Work::Op(OpKind::Kernel) => (paradigm::NONE, role::FUNCTION),
            Work::Op(OpKind::Copy | OpKind::Fill) => (paradigm::NONE, role::DATA_TRANSFER),
            Work::Op(OpKind::Barrier) => (paradigm::NONE, role::BARRIER),
        }
    }
}

fn of_api_function(name: &str) -> (u8, u8) {
    let (paradigm, plain_role) = match Api::of(name) {
        Some(Api::Mpi) => (paradigm::MPI, role::FUNCTION),
        Some(Api::Cuda) => (paradigm::CUDA, role::WRAPPER),
        Some(Api::Hip) => (paradigm::HIP, role::WRAPPER),
        Some(Api::OpenCl) => (paradigm::OPENCL, role::WRAPPER),
        None => (paradigm::NONE, role::WRAPPER),
    };
    let role = DataFlow::of(name).map_or(plain_role, |flow| match flow {
        DataFlow::Barrier => role::BARRIER,
        DataFlow::AllToAll => role::ALL_TO_ALL,
        DataFlow::OneToAll => role::ONE_TO_ALL,
        DataFlow::AllToOne => role::ALL_TO_ONE,
        DataFlow::Scan => role::OTHER_COLLECTIVE,
        DataFlow::PointToPoint => role::POINT_TO_POINT,
        DataFlow::FileContents => role::FILE_IO,
        DataFlow::FileMetadata => role::FILE_IO_METADATA,
    });
    (paradigm, role)
}
