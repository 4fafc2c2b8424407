//! Which libnccl a program would load. The dynamic loader itself is asked.

use super::report::{Area, Host, Notes};
use std::env;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const SONAME: &str = "libnccl.so.2";

/// Prints PyTorch's library that uses NCCL, importing neither PyTorch nor the current folder.
const FIND_TORCH: &str = "import sys; sys.path = [folder for folder in sys.path if folder]; \
    import importlib.util as u; s = u.find_spec('torch'); \
    print(s.submodule_search_locations[0] + '/lib/libtorch_cuda.so', end='')";

/// The file that a shell would run for `program`.
fn on_path(program: &Path) -> Option<PathBuf> {
    let path = env::var_os("PATH").filter(|_| program.components().count() == 1)?;
    env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file())
}

/// That, or the file that it names.
pub(super) fn locate(program: &Path) -> Option<PathBuf> {
    on_path(program).or_else(|| Some(Path::new(".").join(program)).filter(|file| file.is_file()))
}

pub(super) fn examine(program: Option<&Path>, host: &mut Host) {
    let is_python =
        |file: &Path| file.file_name().is_some_and(|it| it.as_bytes().starts_with(b"python"));
    let mut users = Vec::new();
    match program.and_then(locate) {
        Some(python) if is_python(&python) => users.push(match torch_of(&python) {
            Some(torch) => (format!("PyTorch of {}", python.display()), linked_by(&torch)),
            None => (python.display().to_string(), Some(SONAME.into())),
        }),
        Some(file) => users.push((file.display().to_string(), linked_by(&file))),
        None => {
            users.push(("a program with no search path of its own".into(), Some(SONAME.into())));
            let torch = on_path("python3".as_ref()).and_then(|python| torch_of(&python));
            users.extend(torch.map(|torch| ("PyTorch of python3".into(), linked_by(&torch))));
        }
    }
    for (user, wanted) in users {
        if let Some(identity) = judge(&user, wanted.as_deref(), &mut host.on(Area::Library)) {
            host.fact(SONAME, identity);
        }
    }
}

/// Gives the name and version of the library, if there is one.
fn judge(user: &str, wanted: Option<&Path>, notes: &mut Notes) -> Option<String> {
    let remedy =
        "start it with `ferrule run -- PROGRAM`, or put Ferrule's libnccl.so.2 in LD_PRELOAD";
    let Some(wanted) = wanted else {
        notes.note(
            format!("{user} is not linked to {SONAME}"),
            "if it opens the library as it runs, use `ferrule run -- PROGRAM`; if NCCL is built into \
             it, build it again with the shared library",
        );
        return None;
    };
    match Library::open(wanted) {
        Err(why) => {
            notes.note(format!("{user} cannot load {why}"), remedy);
            None
        }
        Ok(Library { path, name, is_ours }) => {
            let summary = format!("{user} loads {}: {name}", path.display());
            match is_ours {
                true => notes.ok(summary),
                false => notes.warning(format!("{summary}, not Ferrule"), remedy),
            }
            Some(name)
        }
    }
}

fn torch_of(python: &Path) -> Option<PathBuf> {
    let output = Command::new(python).args(["-c", FIND_TORCH]).output().ok()?;
    Some(PathBuf::from(OsStr::from_bytes(&output.stdout))).filter(|file| file.is_file())
}

/// The libnccl that comes first among all that `file` brings in, preloaded ones too; its bare name
/// if that is not found.
fn linked_by(file: &Path) -> Option<PathBuf> {
    let output = Command::new("ldd").arg(file).env("LC_ALL", "C").output().ok()?;
    String::from_utf8_lossy(&output.stdout).lines().find_map(|line| {
        let line = line.trim().rsplit_once(" (0x").map_or(line.trim(), |(line, _)| line);
        let (name, place) = line.split_once(" => ").unwrap_or((line, line));
        let is_nccl = Path::new(name).file_name()?.as_bytes().starts_with(b"libnccl.so");
        is_nccl.then(|| if place == "not found" { name } else { place }.into())
    })
}

struct Library {
    path: PathBuf,
    name: String,
    is_ours: bool,
}

impl Library {
    fn open(path: &Path) -> Result<Self, String> {
        let name = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: it is the library that the user's programs run. The functions have these
        // signatures, and each string that is read is one that the loader or the library keeps.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
            if handle.is_null() {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into());
            }
            let theirs = libc::dlsym(handle, c"ncclGetVersion".as_ptr());
            let mut found: libc::Dl_info = std::mem::zeroed();
            if theirs.is_null() || libc::dladdr(theirs, &mut found) == 0 {
                return Err(format!("{}: it has no ncclGetVersion", path.display()));
            }
            let path = OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into();
            let ours = libc::dlsym(handle, c"ferruleGetVersionString".as_ptr());
            if !ours.is_null() {
                let version =
                    std::mem::transmute::<*mut c_void, extern "C" fn() -> *const c_char>(ours);
                let name = format!("Ferrule {}", CStr::from_ptr(version()).to_string_lossy());
                return Ok(Self { path, name, is_ours: true });
            }
            let mut code = 0;
            std::mem::transmute::<*mut c_void, extern "C" fn(&mut c_int) -> c_int>(theirs)(
                &mut code,
            );
            // Up to 2.8, the major version counted thousands.
            let major = if code < 10_000 { 1000 } else { 10_000 };
            let name = format!("NCCL {}.{}.{}", code / major, code % major / 100, code % 100);
            Ok(Self { path, name, is_ours: false })
        }
    }
}
