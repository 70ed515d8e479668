//! Python frames, which other tools write as one string.

use lanescope_model::Site;

/// Kineto cuts `sys.path` off the front of each file, so that only the name tells a library from the user's
/// code. These are the ones that commonly lie between the user and a launch.
#[rustfmt::skip]
const PACKAGES: &[&str] = &[
    "PIL", "accelerate", "aiter", "apex", "datasets", "deepspeed", "diffusers", "einops", "flash_attn",
    "lightning", "megatron", "numpy", "pandas", "peft", "pytorch_lightning", "sglang", "sympy", "timm", "torch",
    "torchaudio", "torchvision", "tqdm", "transformer_engine", "transformers", "triton", "vllm", "xformers",
];

#[rustfmt::skip]
const STANDARD_LIBRARY: &[&str] = &[
    "abc.py", "asyncio", "collections", "concurrent", "contextlib.py", "copy.py", "dataclasses.py", "enum.py",
    "functools.py", "importlib", "inspect.py", "json", "logging", "multiprocessing", "os.py", "pathlib.py",
    "pickle.py", "queue.py", "random.py", "re", "runpy.py", "selectors.py", "socket.py", "subprocess.py",
    "threading.py", "traceback.py", "typing.py", "warnings.py", "weakref.py",
];

/// Whether the path alone shows that the file is Python's own or a package's.
pub fn is_installed(file: &str) -> bool {
    file.starts_with('<')
        || [
            "/site-packages/",
            "/dist-packages/",
            "/lib/python",
            "/lib64/python",
        ]
        .iter()
        .any(|part| file.contains(part))
}

pub fn site(name: &str, file: &str, line: Option<u32>) -> Site {
    let top = file.split('/').next().unwrap_or_default();
    let is_library =
        is_installed(file) || PACKAGES.contains(&top) || STANDARD_LIBRARY.contains(&top);
    Site {
        file: Some(file.into()),
        line,
        is_library,
        ..Site::named(name)
    }
}

/// From Kineto's `file(line): name` or viztracer's `name (file:line)`.
pub fn parse(text: &str) -> Option<Site> {
    let kineto = || {
        let (place, name) = text.split_once("): ")?;
        let (file, line) = place.rsplit_once('(')?;
        Some(site(name, file, Some(line.parse().ok()?)))
    };
    let viztracer = || {
        let (name, place) = text.strip_suffix(')')?.split_once(" (")?;
        let (file, line) = place.rsplit_once(':')?;
        Some(site(name, file, Some(line.parse().ok()?)))
    };
    kineto().or_else(viztracer)
}

/// Of a stack that starts with its innermost frame: the first of the user's, or else the first.
pub fn innermost(stack: &str) -> Option<Site> {
    let frames = || stack.split(';').filter_map(parse);
    frames()
        .find(|frame| !frame.is_library)
        .or_else(|| frames().next())
}

/// A built-in method's name holds its object's address, which would make each call a function of its own.
pub fn without_address(name: &str) -> Site {
    match name.rsplit_once(" at 0x") {
        Some((start, _)) if name.starts_with('<') => Site {
            is_library: true,
            ..Site::named(&format!("{start}>"))
        },
        _ => Site {
            is_library: name.starts_with('<'),
            ..Site::named(name)
        },
    }
}
