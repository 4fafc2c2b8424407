use std::os::unix::fs::symlink;

use ferrule_net::{ErrorKind, select};

use super::*;

/// A folder as `dist/lib` would be, with the example as `libnccl-net-example.so`.
fn installed(test: &str) -> PathBuf {
    let folder = folder(test);
    for name in ["socket", "example"] {
        symlink(built(name), folder.join(format!("libnccl-net-{name}.so"))).unwrap();
    }
    folder
}

/// The name and the file of the choice, and the warnings given.
fn choose(folder: &Path, plugins: &str, net: &str) -> Result<(String, String)> {
    let log = Log::default();
    let host = log.host(&[("NCCL_NET_PLUGIN", plugins), ("NCCL_NET", net)]);
    let selected = select(&host, Some(folder), ferrule_net_socket::init)?;
    let file =
        selected.library.map_or("built in".into(), |path| path.file_name().unwrap().to_owned());
    Ok((format!("{} {}", selected.net.name(), file.display()), log.at(Level::Warn)))
}

#[test]
fn outside_plugins_come_before_ours_and_the_built_in_one_is_last() {
    let folder = installed("order");
    let quietly = |choice: &str| Ok((choice.into(), String::new()));
    let (socket, example) = ("Socket libnccl-net-socket.so", "Example libnccl-net-example.so");
    let path = folder.join("libnccl-net-example.so");

    assert_eq!(choose(&folder, "", ""), quietly(socket));
    for entry in ["example", " example , socket", "libnccl-net-example.so", path.to_str().unwrap()]
    {
        assert_eq!(choose(&folder, entry, ""), quietly(example));
    }
    assert_eq!(choose(&folder, "example", "SOCKET"), quietly(socket));
    assert_eq!(choose(&folder, "socket,example", "example"), quietly(example));

    fs::rename(path, folder.join("libnccl-net.so")).unwrap();
    assert_eq!(choose(&folder, "", ""), quietly("Example libnccl-net.so"));
    assert_eq!(choose(&folder, "None", ""), quietly(socket));
    assert_eq!(choose(&folder.join("empty"), "none", "socket"), quietly("Socket built in"));
}

#[test]
fn a_plugin_that_fails_is_skipped_with_a_warning_only_if_it_was_named() {
    let (_turn, folder) = (c_logger(), installed("skipping"));
    quirky(&folder, "fails", 8, "init fails");
    let empty = quirky(&folder, "empty", 8, "no device");
    fs::write(folder.join("libnccl-net-text.so"), "not a library").unwrap();

    let (choice, warnings) = choose(&folder, "absent,text,fails,empty,example", "").unwrap();
    assert_eq!(choice, "Example libnccl-net-example.so");
    assert_holds(&warnings, "absent of NCCL_NET_PLUGIN: no such library (tried absent, ");
    assert_holds(&warnings, "libnccl-net-text.so: file too short");
    assert_holds(&warnings, "libnccl-net-fails.so: NotYetNamed's init returned ncclSystemError");
    assert_holds(&warnings, "libnccl-net-empty.so: Quirky found no device");

    fs::rename(empty, folder.join("libnccl-net.so")).unwrap();
    assert_eq!(choose(&folder, "", ""), Ok(("Socket libnccl-net-socket.so".into(), String::new())));
}

#[test]
fn nccl_net_takes_the_name_given_at_init_and_no_match_is_an_error() {
    let (_turn, folder) = (c_logger(), installed("naming"));
    quirky(&folder, "good", 9, "");
    quirky(&folder, "fails", 9, "init fails");
    assert_eq!(choose(&folder, "example,good", "quirky").unwrap().0, "Quirky libnccl-net-good.so");

    let error = choose(&folder, "fails,example", "Quirky").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidUsage);
    for part in ["NCCL_NET=Quirky matches no", "no fabric found", "named Example", "named Socket"] {
        assert_holds(&error, part);
    }
}

#[test]
fn a_bad_setting_for_the_last_resort_is_the_error() {
    let host = host(&[("FERRULE_PORT_RANGE", "high")]);
    let error = select(&host, Some(&installed("bad")), ferrule_net_socket::init).err().unwrap();
    assert!(error.message().starts_with("FERRULE_PORT_RANGE=high is invalid"), "{error}");
}
