//! Draws one process's samples as flame charts.

use anyhow::Result;
use lanescope_analysis::chart::{self, Chart};
use lanescope_model::table::Arguments;
use lanescope_model::{Sample, Site, SiteCache, SiteRef, Sites};
use rustc_hash::FxHashMap;

use super::{Canvas, Slice, Track};

pub struct Charts {
    by_thread: FxHashMap<u32, (Track, Chart<SiteRef>)>,
    /// These are copies of the functions' sites, since a slice may outlast its batch.
    sites: Sites,
    copies: SiteCache<SiteRef>,
    waiting: SiteRef,
}

impl Default for Charts {
    fn default() -> Self {
        let mut sites = Sites::default();
        let waiting = sites.add(Site::named(Sample::WAITING));
        Self {
            by_thread: FxHashMap::default(),
            sites,
            copies: SiteCache::default(),
            waiting,
        }
    }
}

impl Charts {
    pub fn has_thread(&self, tid: u32) -> bool {
        self.by_thread.contains_key(&tid)
    }

    pub fn add_thread(&mut self, tid: u32, track: Track) {
        self.by_thread.insert(tid, (track, Chart::default()));
    }

    pub fn add(&mut self, sample: &Sample, sites: &Sites, canvas: &mut impl Canvas) -> Result<()> {
        let Some((track, chart)) = self.by_thread.get_mut(&sample.tid) else {
            return Ok(());
        };
        let copy = |function: &SiteRef| {
            self.copies
                .get(sites, *function, |site| self.sites.add(site.clone()))
        };
        let stack: Vec<_> = sample
            .functions
            .iter()
            .map(copy)
            .chain((!sample.on_cpu).then_some(self.waiting))
            .collect();
        draw(chart.add(sample, &stack), *track, &self.sites, canvas)
    }

    pub fn finish(self, canvas: &mut impl Canvas) -> Result<()> {
        self.by_thread
            .into_values()
            .try_for_each(|(track, chart)| draw(chart.finish(), track, &self.sites, canvas))
    }
}

fn draw(
    slices: Vec<chart::Slice<SiteRef>>,
    track: Track,
    sites: &Sites,
    canvas: &mut impl Canvas,
) -> Result<()> {
    slices.into_iter().try_for_each(
        |chart::Slice {
             function,
             start_ns,
             end_ns,
             ..
         }| {
            canvas.slice(Slice {
                track,
                category: "sample",
                sites,
                site: function,
                location: function,
                start_ns,
                end_ns,
                arguments: Arguments::new(),
                flow: None,
                launched_from: None,
            })
        },
    )
}
