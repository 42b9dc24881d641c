use serde_json::json;

use super::*;

const REGISTRY: &str = "projects/farm/locations/north/registries/pumps";
const CSV: &str = "id,public_key,blocked,metadata.site\npump,\"BEGIN\nEND\",false,São Brás\nfan,KEY,true,\n";

fn items(file: impl AsRef<[u8]>) -> Vec<(u64, Item)> {
    let mut items = Vec::new();
    read(file.as_ref(), &mut |line, item| {
        items.push((line, item));
        true
    });
    items
}

fn without_lines(file: impl AsRef<[u8]>) -> Vec<Item> {
    items(file).into_iter().map(|(_, item)| item).collect()
}

/// Checks each item's line, and that it holds the phrase.
#[track_caller]
fn assert_reads(file: impl AsRef<[u8]>, expected: &[(u64, &str)]) {
    let items = items(file);
    let fits = |((line, item), (at, phrase)): (&(u64, Item), &(u64, &str))| {
        line == at && format!("{item:?}").contains(phrase)
    };
    assert!(items.len() == expected.len() && items.iter().zip(expected).all(fits), "{items:#?}");
}

fn described(id: &str, num_id: u64) -> Value {
    json!({ "config": { "version": "7" }, "id": id, "name": format!("{REGISTRY}/devices/{num_id}"), "numId": num_id.to_string() })
}

fn yaml(id: &str, num_id: u64) -> String {
    format!("config:\n  version: '7'\nid: {id}\nname: {REGISTRY}/devices/{num_id}\nnumId: '{num_id}'\n")
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let clean = without_lines(CSV);
    let fields = json!({
        "id": "pump", "credentials": [{ "publicKey": { "key": "BEGIN\nEND\n" } }], "blocked": false,
        "metadata": { "site": "São Brás" },
    });
    assert_eq!((&clean[0], clean.len()), (&Item::Device { registry: None, fields }, 2));
    for saved in [
        format!("\u{feff}{CSV}"),
        CSV.replace('\n', "\r\n"),
        CSV.replace('\n', "\r"),
        CSV.replace(',', ";"),
        CSV.replace(',', "\t"),
        CSV.replace(
            "id,public_key,blocked,metadata.site",
            " Device ID ,\"Public Key\",BLOCKED,Metadata.Site",
        ),
        CSV.replace("\nfan", "\n\n,,,\n# spares\nfan"),
        CSV.replace("false", "No").replace("true", " TRUE "),
        CSV.replace("\"BEGIN\nEND\"", "BEGIN\\nEND\\n"),
        CSV.trim_end().to_owned(),
        format!("sep=,\n\"Batch 7, 5\" pumps\n\n{CSV}"),
    ] {
        assert_eq!(without_lines(&saved), clean, "{saved}");
    }
    let utf16: Vec<_> = format!("\u{feff}{CSV}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(without_lines(utf16), clean);
    assert_eq!(without_lines(CSV.repeat(2)), [clean.clone(), clean].concat());
}

#[test]
fn a_bad_row_is_named_by_its_line_and_the_others_are_read() {
    let file = b"Title\r\nid,public_key,blocked,note\r\na,\"K\r\nK\"\r\n\r\nb,K,maybe\r\nc,K,,S\xe3o\r\nd,K,,x,y\r\nTotal\r\ne,K";
    let expected = [
        (2, "note"),
        (3, "Device"),
        (6, "maybe"),
        (7, "UTF-8"),
        (8, "5 cells"),
        (9, "no public_key"),
        (10, "Device"),
    ];
    assert_reads(file, &expected);
}

#[test]
fn every_wrapping_of_gclouds_output_gives_the_same_devices() {
    let (a, b) = (described("no", 21), described("fan", 22));
    let clean = without_lines(format!("{a:#}\n{b:#}\n"));
    let fields = json!({ "config": { "version": "7" }, "id": "no", "numId": "21" });
    assert_eq!((&clean[0], clean.len()), (&Item::Device { registry: Some(REGISTRY.into()), fields }, 2));
    let (first, second) = (yaml("no", 21), yaml("fan", 22));
    let as_item = |text: &str| format!("- {}\n", text.trim_end().replace('\n', "\n  "));
    for file in [
        format!("{a}{b}"),
        format!("[{a},{b}]"),
        format!("[{a}]\n[{b}]"),
        format!("{{\"devices\":[{a}],\"nextPageToken\":\"x\"}}\n{{\"devices\":[{b}]}}"),
        format!("[{a},{b}]").replace("numId", "num_id"),
        format!("---\n{first}---\n{second}---\n"),
        format!("{first}{second}"),
        format!("devices:\n{}{}", as_item(&first), as_item(&second)),
    ] {
        assert_eq!(without_lines(&file), clean, "{file}");
    }
    assert_reads(format!("{{\"devices\":[{a}],\"nextPageToken\":\"x\"}}"), &[(1, "Device"), (1, "one page")]);
}

#[test]
fn in_appended_yaml_a_block_stays_with_its_device() {
    let file = format!("{}blocked: true\n{}", yaml("pump", 21), yaml("fan", 22));
    let is_blocked = |(line, item): (u64, Item)| (line, format!("{item:?}").contains("blocked"));
    assert_eq!(items(file).into_iter().map(is_blocked).collect::<Vec<_>>(), [(1, false), (6, true)]);
    assert_reads("id: pump\nblocked: true\nid: fan\n", &[(3, "---")]);
}

#[test]
fn reading_goes_on_after_a_broken_object_where_it_can() {
    let good = described("pump", 21);
    assert_reads(
        format!("{good}\n{{\"id\":\"cut\n{good}\n{{\"id\":\"cut\",\n{good}"),
        &[(1, "Device"), (2, "line 3"), (3, "Device"), (4, "line 5"), (5, "Device")],
    );
    assert_reads(format!("WARNING: update gcloud\n[{good}]"), &[(1, "line 2"), (2, "Device")]);
    assert_reads(format!("[{good},\n {good}"), &[(1, "Device"), (2, "Device"), (2, "cut short")]);
    assert_reads(format!("[{good},\n oops,\n {good}]"), &[(1, "Device"), (2, "rest of the file")]);
}

#[test]
fn emqx_rows_pair_up_only_with_their_neighbour() {
    let row = |id: &str, key: &str| json!({ "deviceid": id, "project": "farm", "location": "north", "registry": "pumps", "keys": [{ "key": key, "expires_at": 86_400.0 }] });
    let rows =
        [row("one", "K"), row("21", "K"), row("two", "K"), row("three", "K"), row("23", "K"), row("24", "K")];
    let items = without_lines(json!(rows).to_string());
    let ids = |item: &Item| match item {
        Item::Device { fields, .. } => {
            json!([fields["id"], fields["numId"], fields["credentials"][0]["expirationTime"]])
        }
        _ => json!("fault"),
    };
    let day = "1970-01-02T00:00:00Z";
    let expected = json!([["one", "21", day], ["two", null, day], ["three", "23", day], "fault"]);
    assert_eq!(items.iter().map(ids).collect::<Value>(), expected);
}

#[test]
fn what_is_no_fleet_gets_one_fault_that_says_why() {
    for (file, phrase) in [
        (String::new(), "holds no device"),
        ("[]".into(), "holds no device"),
        ("id,public_key\n".into(), "holds no device"),
        ("id,public_key\na, \"K\"\n".into(), "opening quote"),
        ("id,public_key,ID\na,K,b\n".into(), "stands twice"),
        ("ID    NUM_ID  BLOCKED\npump  21\n".into(), "holds no keys"),
        ("PK\u{3}\u{4}\0\0".into(), "workbook"),
        ("{\"hello\":1}".into(), "no id and no name"),
        (format!("id,public_key\na,\"{}", "K".repeat(3 << 20)), "2 MB"),
        (format!("{{\"id\":\"{}", "K".repeat(3 << 20)), "2 MB"),
        (format!("id: {}", "K".repeat(3 << 20)), "2 MB"),
        ("[".repeat(100_000), "recursion limit"),
        (format!("id: {}", "- ".repeat(100_000)), "YAML"),
        (format!("id:\n{}", "- ".repeat(100_000)), "YAML"),
        ("id: &a [x]\nname: *a\n".into(), "alias"),
    ] {
        let items = without_lines(&file);
        assert!(matches!(&items[..], [Item::Fault(fault)] if fault.contains(phrase)), "{phrase}: {items:?}");
    }
}

#[test]
fn a_file_that_is_cut_or_damaged_anywhere_still_gets_an_answer() {
    let device = described("pump", 21);
    let emqx = json!([{ "deviceid": "pump", "keys": [{ "key": "K" }] }, { "deviceid": "21", "keys": [7] }]);
    let files = [CSV.into(), format!("{device:#}\n[{device}]"), yaml("pump", 21).repeat(2), emqx.to_string()];
    for file in &files {
        for index in 0..file.len() {
            let (before, after) = file.as_bytes().split_at(index);
            assert_ne!(items(before), []);
            for byte in b"\"{[:-\n\xff" {
                assert_ne!(items([before, &[*byte], &after[1..]].concat()), []);
            }
        }
    }
    for seed in weirgate_testbed::seeds() {
        let mut random = fastrand::Rng::with_seed(seed);
        let file = weirgate_testbed::mutate(random.choice(&files).unwrap().clone().into(), &mut random);
        assert_ne!(items(file), [], "seed {seed}");
    }
}
