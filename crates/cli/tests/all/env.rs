//! `ferrule env`, and the page that is made from the same table.

use crate::{ferrule, folder, run};
use ferrule_base::settings::TABLE;
use serde_json::Value;
use std::fs;

fn variable<'a>(report: &'a Value, name: &str) -> &'a Value {
    let variables = report["variables"].as_array().unwrap();
    variables.iter().find(|variable| variable["name"] == name).expect(name)
}

#[test]
fn each_variable_is_used_ignored_or_invalid() {
    let cases = [
        ("NCCL_DEBUG", " info ", "used", ""),
        ("NCCL_ALGO", "NVLS", "used", "lacks"),
        ("NCCL_NVLS_ENABLE", "1", "ignored", "no effect"),
        ("NCCL_SOCKET_IFNAM", "eth0", "ignored", "did you mean NCCL_SOCKET_IFNAME?"),
        ("NCCL_BUFFSIZE", "big", "invalid", "the default is used"),
        ("NCCL_PROTO", "fast", "invalid", "init will fail: it takes a list of Auto, LL"),
    ];
    let set = cases.map(|(name, value, ..)| (name, value));
    let (report, text) =
        (run(ferrule("env --json").envs(set)).json(), run(ferrule("env").envs(set)).text());
    for (name, value, status, note) in cases {
        let found = variable(&report, name);
        assert_eq!((&found["status"], &found["origin"]), (&status.into(), &"environment".into()));
        assert!(found["note"].as_str().unwrap_or("").contains(note), "{found}");
        assert!(text.contains(&format!("{status:<8} {name}={}", value.trim())), "{text}");
        assert!(text.contains(note), "{text}");
    }
    assert_eq!(variable(&report, "NCCL_SOCKET_IFNAM")["suggestion"], "NCCL_SOCKET_IFNAME");
}

#[test]
fn a_file_is_shown_by_line_and_yields_to_the_environment() {
    let home = folder("env-file");
    let lines =
        "\u{feff}# ours\r\nNCCL_ALGO=Tree\r\nwhat?\r\nNCCL_PROTO=LL\r\nNCCL_CONF_FILE=/x\r\n";
    fs::write(home.join(".nccl.conf"), lines).unwrap();
    let set = [("HOME", home.to_str().unwrap()), ("NCCL_PROTO", "Simple")];
    let report = run(ferrule("env --json").envs(set)).json();
    assert!(variable(&report, "NCCL_ALGO")["origin"].as_str().unwrap().ends_with(".nccl.conf:2"));
    assert_eq!(variable(&report, "NCCL_PROTO")["value"], "Simple");
    assert_eq!(variable(&report, "NCCL_CONF_FILE")["status"], "ignored");
    assert!(report["problems"][0].as_str().unwrap().contains(".nccl.conf:3: expected NAME=VALUE"));
    assert!(run(ferrule("env").envs(set)).text().contains(".nccl.conf:3: expected NAME=VALUE"));
}

#[test]
fn secrets_and_control_characters_are_never_printed() {
    let names = ["FERRULE_SECRET", "ferrule_secret", "FERRULE_SECERT", "NCCL_PLUGIN_API_KEY"];
    for arguments in ["env", "env --all", "env --json"] {
        let mut command = ferrule(arguments);
        command.envs(names.map(|name| (name, "hunter2"))).env("NCCL_HOSTID", "a\x1b[2Jb");
        let text = run(&mut command).text();
        assert!(names.iter().all(|name| text.contains(name)), "{text}");
        assert!(!text.contains("hunter2") && !text.contains('\x1b'), "{text}");
    }
}

#[test]
fn all_lists_every_setting_with_its_default() {
    let (text, report) =
        (run(&mut ferrule("env --all")).text(), run(&mut ferrule("env -a --json")).json());
    assert!(text.contains("NCCL_ALGO (default: Auto)"), "{text}");
    for (index, setting) in TABLE.iter().enumerate() {
        assert!(text.contains(setting.meaning));
        assert_eq!(report["settings"][index]["name"], setting.name);
    }
}

#[test]
fn the_settings_page_is_up_to_date() {
    const MARK: &str = "<!-- The rest is made from crates/base/src/settings/table.rs. -->\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    let page = fs::read_to_string(path).unwrap();
    let (head, _) = page.split_once(MARK).expect("the page has lost its mark");
    let mut fresh =
        format!("{head}{MARK}\n| setting | default | takes | meaning |\n|---|---|---|---|\n");
    for setting in TABLE {
        let default = if setting.default.is_empty() {
            "unset".into()
        } else {
            format!("`{}`", setting.default)
        };
        let cells = [&format!("`{}`", setting.name), &default, setting.allowed, setting.meaning];
        fresh += &format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "));
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, fresh).unwrap();
    }
    assert!(
        page == fresh,
        "docs/settings.md is stale: run `UPDATE_DOCS=1 cargo test -p ferrule-cli settings_page`"
    );
}
