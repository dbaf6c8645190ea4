use std::ffi::CString;
use std::io::Write;

use tar::{EntryType, Header};

use super::digest::Digest;
use super::tree::{Data, ROOT};
use super::*;

/// An image that is in memory: its layers, and the digests that it claims for them.
struct Made(Vec<Vec<u8>>, Vec<Digest>);

impl Source for Made {
    fn describe(&self) -> Result<(Vec<u8>, Vec<Blob>)> {
        let ids: Vec<_> = self.1.iter().map(Digest::to_string).collect();
        let config = serde_json::json!({"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": ids}});
        let blob = |(at, tar): (usize, &Vec<u8>)| Blob {
            path: at.to_string(),
            digest: None,
            size: tar.len() as u64,
        };
        Ok((config.to_string().into(), self.0.iter().enumerate().map(blob).collect()))
    }

    fn layer(&self, blob: &Blob, _: &Progress) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(&self.0[blob.path.parse::<usize>()?][..]))
    }
}

/// Of words `FOLDER/`, `FILE=TEXT`, `SYMLINK>TARGET` and `HARDLINK~TARGET`, whatever their paths.
fn tar(words: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for word in words.split(' ') {
        let (path, rest) = word.split_at(word.find(['=', '>', '~']).unwrap_or(word.len()));
        let (kind, link, data) = match rest.split_at(rest.len().min(1)) {
            ("=", text) => (EntryType::Regular, "", text),
            (">", target) => (EntryType::Symlink, target, ""),
            ("~", target) => (EntryType::Link, target, ""),
            _ => (EntryType::Directory, "", ""),
        };
        archive.append(&header(kind, path, link, data.len() as u64), data.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn header(kind: EntryType, path: &str, link: &str, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.set_link_name_literal(link).unwrap();
    header.set_entry_type(kind);
    header.set_mode(0o644);
    header.set_size(size);
    header.set_cksum();
    header
}

fn import_into(folder: &Path, layers: Vec<Vec<u8>>) -> Result<Tree> {
    let ids = layers.iter().map(|tar| Digest::of(tar)).collect();
    Ok(import(&Made(layers, ids), &Cache::open(folder)?)?.0.tree)
}

/// The tree in the words of `tar`, without the kernel's folders.
fn flatten(layers: &[&str]) -> Result<String> {
    fn list(tree: &mut Tree, node: usize, path: &str) -> Vec<String> {
        let names: Vec<(CString, usize)> = match &tree.nodes[node].data {
            Data::Listing { names, .. } if names.is_empty() => return vec![format!("{path}/")],
            Data::Listing { names, .. } => names.clone(),
            Data::Symlink(target) => return vec![format!("{path}>{}", target.escape_ascii())],
            _ => {
                return vec![format!(
                    "{path}={}",
                    tree.read(path, 99).unwrap().unwrap().escape_ascii()
                )];
            }
        };
        let below = |(name, child): (CString, _)| {
            list(tree, child, &format!("{path}/{}", name.to_str().unwrap()))
        };
        names.into_iter().flat_map(below).collect()
    }
    let mut tree =
        import_into(tempfile::tempdir()?.path(), layers.iter().map(|it| tar(it)).collect())?;
    let mut words = list(&mut tree, ROOT, "");
    words.retain(|word| !["/dev/", "/proc/", "/sys/"].contains(&&**word));
    Ok(words.join(" "))
}

#[test]
fn layers_lie_over_each_other_as_the_specification_says() {
    for (layers, wanted) in [
        (&["a=1 d/x=2", "a=3 d/ d/y=4"][..], "/a=3 /d/x=2 /d/y=4"),
        (&["a=1 d/x=2 e/x=3", ".wh.a= .wh.d= e/.wh.x= .wh.absent="], "/e/"),
        (&["d/old=1 d/s/old=2", "d/s/new=3 d/.wh..wh..opq= d/late=4"], "/d/late=4 /d/s/new=3"),
        (&["a=1 d/old=1", "a=2 .wh.a= d/new=2 .wh.d="], "/a=2 /d/new=2"),
        (&["a=1 d/x=2", "a/ d=3"], "/a/ /d=3"),
        (&["a=1", "b~a", "a=2"], "/a=2 /b=1"),
        (&["usr/lib/ lib>usr/lib", "lib/x=1 y~lib/x"], "/lib>usr/lib /usr/lib/x=1 /y=1"),
        (&["usr/lib/x=1 lib>usr/lib", "lib/"], "/lib/ /usr/lib/x=1"),
        (&["c/a=1 d/a=2 e/a=3", "c=4 c/.wh.a= d>e d/.wh.a="], "/c=4 /d>e /e/a=3"),
        (&["dev>/etc proc=1"], ""),
    ] {
        assert_eq!(flatten(layers).unwrap(), wanted, "{layers:?}");
    }
}

#[test]
fn a_hostile_layer_stays_within_its_tree() {
    for (layers, wanted) in [
        (&["../../a=1 /b=2 c/../../../d=3"][..], "/a=1 /b=2 /d=3"),
        (&["l>/etc l/passwd=1"], "/etc/passwd=1 /l>/etc"),
        (&["d/l>../../../.. a=1", "d/l/.wh.a= d/l/b=2"], "/b=2 /d/l>../../../.."),
        (&["a=1", ".wh..= .wh...= .wh.="], "/a=1"),
    ] {
        assert_eq!(flatten(layers).unwrap(), wanted, "{layers:?}");
    }
    for (layer, cause) in [
        ("a~/etc/passwd", "no file of the image"),
        ("l>/etc a~l/passwd", "no file of the image"),
        ("d/ d/a~d", "no file of the image"),
        ("l>l l/a=1", "loop"),
        ("a=1 a/b=2", "not a folder"),
    ] {
        let error = format!("{:#}", flatten(&[layer]).unwrap_err());
        assert!(error.contains(cause), "{layer}: {error}");
    }
}

#[test]
fn work_that_grows_faster_than_the_layer_is_refused() {
    let files: String = (0..3000).map(|number| format!("{number}= ")).collect();
    let error = flatten(&[&format!("{files}{}a=", ".wh..wh..opq= ".repeat(3000))]).unwrap_err();
    assert!(format!("{error:#}").contains("far more work"), "{error:#}");
}

#[test]
fn long_names_are_whole_in_gnus_form() {
    let (mut archive, name) = (tar::Builder::new(Vec::new()), "n".repeat(200));
    archive.append_data(&mut header(EntryType::Regular, "", "", 1), &name, &b"1"[..]).unwrap();
    archive.append_link(&mut header(EntryType::Symlink, "", "", 0), "link", &name).unwrap();
    let mut tree =
        import_into(tempfile::tempdir().unwrap().path(), vec![archive.into_inner().unwrap()])
            .unwrap();
    assert_eq!(tree.read("/link", 9).unwrap().unwrap(), b"1");
}

#[test]
fn a_layer_cannot_pass_for_another() {
    let (folder, honest) = (tempfile::tempdir().unwrap(), tar("a=honest"));
    let forged = Made(vec![tar("a=forged")], vec![Digest::of(&honest)]);
    let error = import(&forged, &Cache::open(folder.path()).unwrap()).err().unwrap();
    assert!(format!("{error:#}").contains("its contents have the digest"), "{error:#}");
    let mut tree = import_into(folder.path(), vec![honest]).unwrap();
    assert_eq!(tree.read("/a", 9).unwrap().unwrap(), b"honest");
}

#[test]
fn a_damaged_file_of_the_cache_is_made_again() {
    let (folder, layer) = (tempfile::tempdir().unwrap(), tar("a=1"));
    let path = folder.path().join("layers").join(Digest::of(&layer).hex());
    for damage in [&b""[..], &[0xff; 64]] {
        import_into(folder.path(), vec![layer.clone()]).unwrap();
        std::fs::write(&path, damage).unwrap();
    }
    assert_eq!(
        import_into(folder.path(), vec![layer]).unwrap().read("/a", 9).unwrap().unwrap(),
        b"1"
    );
}

#[test]
fn a_bomb_is_refused_before_it_is_written_or_held() {
    let padded = |header: Header| {
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packed
            .write_all(header.as_bytes())
            .and_then(|()| packed.write_all(&vec![0; 4 << 20]))
            .unwrap();
        packed.finish().unwrap()
    };
    for (layer, cause) in [
        (padded(header(EntryType::Regular, "a", "", 1 << 50)), "expands past 2 MiB"),
        (padded(header(EntryType::GNULongName, "a", "", 1 << 50)), "headers"),
        (padded(header(EntryType::Directory, "a", "", 0)), "padding"),
        (tar("a=text")[..514].into(), "ends within a"),
        (vec![b'x'; 2000], "no tar archive"),
    ] {
        let (blob, mut out) =
            (Blob { path: String::new(), digest: None, size: layer.len() as u64 }, Vec::new());
        let progress = Progress::new(String::new(), 0);
        let error =
            layer::convert(&layer[..], &blob, &mut out, &mut Budget::of(2 << 20), &progress);
        let error = format!("{:#}", error.unwrap_err());
        assert!(error.contains(cause) && out.len() < 100, "{error}");
    }
}

#[test]
fn owners_and_attributes_come_from_pax_headers_too() {
    let mut archive = tar::Builder::new(Vec::new());
    let extensions = [
        ("SCHILY.xattr.security.ima", "\n12 uid=1234\n"),
        ("path", "a"),
        ("uid", "3000000"),
        ("SCHILY.xattr.security.capability", "c\nap"),
        ("SCHILY.xattr.trusted.overlay.opaque", "y"),
    ];
    archive.append_pax_extensions(extensions.map(|(key, value)| (key, value.as_bytes()))).unwrap();
    archive.append(&header(EntryType::Regular, "short", "", 0), &[][..]).unwrap();
    let tree =
        import_into(tempfile::tempdir().unwrap().path(), vec![archive.into_inner().unwrap()])
            .unwrap();
    let metadata = &tree.nodes[tree.child(ROOT, c"a").unwrap()].metadata;
    assert_eq!(metadata.uid, 3_000_000);
    assert_eq!(metadata.attributes, [(b"security.capability".into(), b"c\nap".into())]);
}

#[test]
fn an_index_leads_to_the_image_for_this_machine() {
    let config =
        br#"{"os": "linux", "architecture": "amd64", "rootfs": {}, "config": {"Env": null}}"#;
    let describe = |bytes: &[u8], architecture| {
        let platform = serde_json::json!({"os": "linux", "architecture": architecture});
        serde_json::json!({"digest": Digest::of(bytes).to_string(), "size": bytes.len(), "platform": platform})
    };
    let image = serde_json::json!({"config": describe(config, "")}).to_string();
    let resolve = |manifests: &[serde_json::Value], served: &str| {
        let index = manifest::Document::parse(
            serde_json::json!({"manifests": manifests}).to_string().as_bytes(),
        )?;
        index
            .resolve(|_, is_manifest| Ok(if is_manifest { served.into() } else { config.into() }))
            .map(|it| it.0)
    };
    let mut all =
        [describe(b"", "arm64"), describe(b"", "amd64"), describe(image.as_bytes(), "amd64")];
    all[1]["platform"]["variant"] = "v4".into();
    assert!(Config::parse(&resolve(&all, &image).unwrap()).is_ok());
    assert!(resolve(&all, "{}").unwrap_err().to_string().contains("has the digest"));
    assert!(resolve(&all[..1], &image).unwrap_err().to_string().contains("no variant"));
}
