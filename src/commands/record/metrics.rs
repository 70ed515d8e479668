//! The flags of `record` for hardware metrics and device faults.

use clap::value_parser;
use lanescope_format::settings::metrics::{DEFAULT_HZ, KernelChoice, Request};

use super::functions::pattern;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Sample these groups, presets or metrics of each GPU in time; `lanescope devices` lists them
    #[arg(long, value_name = "GROUP", value_delimiter = ',', value_parser = name)]
    metrics: Vec<String>,
    /// How many times a second
    #[arg(long, value_name = "HZ", default_value_t = DEFAULT_HZ, requires = "metrics")]
    #[arg(value_parser = value_parser!(u32).range(1..=200_000))]
    metrics_rate: u32,
    /// Count these exactly for each kernel, which runs them one at a time; with no names, those of
    /// --metrics
    #[arg(long, value_name = "GROUP", value_delimiter = ',', value_parser = name)]
    #[arg(num_args = 0..=1, require_equals = true)]
    metrics_per_kernel: Option<Vec<String>>,
    /// Count only the kernels that match
    #[arg(long, value_name = "REGEX", value_parser = pattern, requires = "metrics_per_kernel")]
    metrics_kernels: Option<String>,
    /// Report the kernel, address, thread and registers of each fault on a Level Zero device
    #[arg(long)]
    device_faults: bool,
}

fn name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned())
        .filter(|name| !name.is_empty())
        .ok_or("give a name that `lanescope devices` lists")
}

impl Arguments {
    /// A bare `--metrics-per-kernel` takes over the names of `--metrics`, which are then counted
    /// instead of sampled.
    pub fn into_request(self) -> Result<Request, clap::Error> {
        let (sampled, per_kernel) = match self.metrics_per_kernel {
            Some(names) if names.is_empty() && self.metrics.is_empty() => {
                let message =
                    "--metrics-per-kernel needs names: write --metrics-per-kernel=GROUP\n";
                return Err(clap::Error::raw(
                    clap::error::ErrorKind::MissingRequiredArgument,
                    message,
                ));
            }
            Some(names) if names.is_empty() => (Vec::new(), self.metrics),
            names => (self.metrics, names.unwrap_or_default()),
        };
        let kernels = KernelChoice {
            include: self.metrics_kernels,
            ..KernelChoice::default()
        };
        Ok(Request {
            sampled,
            hz: self.metrics_rate,
            per_kernel,
            kernels,
            faults: self.device_faults,
        })
    }
}
