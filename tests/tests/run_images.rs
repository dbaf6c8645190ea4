//! `nsgx run --oci`, with images that umoci, skopeo and GNU tar made, and Debian's registry.

use std::fs;
use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use nsgx_tests::{Output, Running, Sandbox, Signal, bash, built, free_port, output, root, text};

/// `user:secret`, as Docker's file and as the registry's have it.
const AUTH: &str = "dXNlcjpzZWNyZXQ=";
const HTPASSWD: &str = "user:$2b$04$j3OrhzpuJ/xF9tLHkvcf8OmNw3upxfwzZsUXsi13hg.St7xxZg8Cu";
const SKOPEO: &str = "skopeo --insecure-policy copy -q";

fn with_images(sandbox: Sandbox) -> Sandbox {
    built("tests/guest/checks");
    output(Command::new(root().join("tests/images/build.sh")).arg(sandbox.dir())).success();
    sandbox.give_away();
    sandbox
}

/// Does all but boot.
fn prepare(sandbox: &Sandbox, options: &[&str]) -> Output {
    sandbox.run(&[&["--print-command", "--oci"], options].concat()).output(&[])
}

fn cached(sandbox: &Sandbox, folder: &str) -> usize {
    fs::read_dir(sandbox.path("cache/nsgx/images-1").join(folder)).unwrap().count()
}

#[test]
fn an_image_runs_as_docker_would_run_it_without_root() {
    let sandbox = with_images(Sandbox::unprivileged());
    bash(&sandbox.dir(), "mkdir data; echo host >data/in; echo one >file").success();
    sandbox.give_away();
    let options =
        "--oci layout:app --env GREETING=hi --mount data:/var/run/data --mount file:/etc/file:ro";
    let mut vm =
        nsgx_tests::Shell::new(sandbox.run(&options.split(' ').collect::<Vec<_>>()).start(&[]));
    let mut shows =
        |script: &str, wanted: &str| assert_eq!(vm.sh(script).success(), wanted, "{script}");

    shows(
        "echo $FROM $GREETING $HOME $PWD $LANG; id -u; id -G",
        "entrypoint hi /home/app /home/app\n1000\n100 7\n",
    );
    shows("ls -A /opaque; ls -d /deleted /gone /usr/bin 2>/dev/null || true", "new\n");
    shows("stat -c '%h %u' /first; test /first -ef /second && cat /second", "2 0\nlinked\n");
    shows(
        "stat -c '%A %u:%g %t,%T' /setuid /device",
        "-rwsr-xr-x 1000:100 0,0\ncrw-rw-rw- 1000:100 1,3\n",
    );
    shows(
        "echo new >here; cat here; touch /etc/x 2>&1 || true",
        "new\ntouch: /etc/x: Permission denied\n",
    );
    shows("cat /var/run/data/in /etc/file; echo guest >/var/run/data/out", "host\none\n");
    shows("grep -c localhost /etc/hosts; cat /etc/resolv.conf", "2\n");
    // Each has the image's own library on its path, which would fail.
    shows("/on-musl; echo $?; LD_LIBRARY_PATH= /on-musl; echo $?", "0\n0\n");
    vm.sh("httpd -p 127.0.0.1:80 >/dev/null 2>&1").success();
    vm.sh("test -S /var/run/aesmd/aesm.socket && test -w /dev/sgx_enclave").success();
    vm.sh("echo two >/etc/file").failure(1, "Read-only");
    vm.finish();

    assert_eq!(fs::read_to_string(sandbox.dir().join("data/out")).unwrap(), "guest\n");
    assert_eq!(
        sandbox.dir().join("data/out").metadata().unwrap().uid(),
        sandbox.dir().metadata().unwrap().uid()
    );
    let odd = "find cache ! -type d '(' ! -type f -o -perm /7111 ')'";
    assert_eq!(bash(&sandbox.path(""), odd).success(), "");
}

#[test]
fn options_replace_the_images_settings_and_its_enclaves_get_quotes() {
    let sandbox = with_images(Sandbox::new());
    bash(
        &sandbox.dir(),
        &format!("{SKOPEO} oci:layout:app docker-archive:saved.tar:app:1; gzip -1 saved.tar"),
    )
    .success();
    let script = "pwd; echo ${FROM-none} $HOME; id -u; mv /opaque /moved; ls /moved
        /checks sdk::anyone_gets_a_quote sdk::fast_entry_goes >/log || cat /log
        trap 'echo stopped; exit 3' USR1; echo ready; sleep 900 & wait";
    let options =
        ["--oci", "saved.tar.gz", "--user", "root", "--workdir", "made", "--entrypoint", "sh"];
    let mut vm = sandbox.run(&options).start(&["-c", script]);
    assert_eq!(vm.expect("ready\n"), "/home/app/made\nnone /root\n0\nnew\n");
    vm.signal(Signal::SIGTERM);
    let ended = vm.wait();
    assert_eq!((ended.status, &*ended.stdout), (3, "stopped\n"), "{ended}");
}

#[test]
fn every_form_gives_the_same_layers_and_bad_input_names_its_cause() {
    let sandbox = with_images(Sandbox::new());
    let script = format!(
        "{SKOPEO} oci:layout:app docker-archive:saved.tar:example/app:1
         {SKOPEO} oci:layout:app oci-archive:oci.tar
         {SKOPEO} --dest-compress-format zstd docker-archive:saved.tar oci:zstd:1
         head -c 100000 saved.tar >cut.tar; echo text >text.tar; mkdir empty
         cp -r layout damaged; printf x | dd of=\"$(ls -S damaged/blobs/sha256/* | head -1)\" seek=5000 bs=1 conv=notrunc
         umoci config --image layout:base --tag arm --architecture arm64
         umoci config --image layout:base --tag idle --clear config.cmd"
    );
    bash(&sandbox.dir(), &script).success();
    let small = sandbox.run(&["--oci", "layout:app"]).host_env("NSGX_IMAGE_LIMIT", "3M");
    small.output(&[]).failure(125, "expands past 3 MiB");
    prepare(&sandbox, &["damaged:app"]).failure(125, "has the digest");
    assert_eq!(cached(&sandbox, "layers"), 1);
    for image in ["zstd", "saved.tar", "saved.tar:app:1", "oci.tar", "./layout:app", "layout:base"]
    {
        let prepared = prepare(&sandbox, &[image]);
        prepared.success();
        assert_eq!(
            prepared.stderr.contains("unpacking layer 2 of 3"),
            image == "zstd",
            "{prepared}"
        );
    }
    assert_eq!(cached(&sandbox, "layers"), 3);

    for (options, cause) in [
        (&["layout"][..], "several images; add a colon and one of: "),
        (&["layout:other"], "no image \"other\""),
        (&["layout:arm"], "linux/arm64"),
        (&["layout:idle"], "has no command"),
        (&["cut.tar"], "cannot use the image cut.tar"),
        (&["text.tar"], "no whole tar archive"),
        (&["./empty"], "neither an OCI layout"),
        (&["absent.tar"], "no such file"),
        (&["Not A Name"], "no reference"),
        (&["localhost/absent", "--pull", "never"], "the cache lacks it"),
        (&["layout:app", "--user", "nobody"], "no user \"nobody\""),
        (&["layout:app", "--mount", "absent:/data"], "cannot share"),
        (&["layout:app", "--mount", "empty:/data:z"], "only options"),
        (&["layout:app", "--mount", "empty:/a", "--mount", "zstd:/a"], "on /a already"),
        (&["layout:app", "--dir", "."], "cannot be used with"),
    ] {
        prepare(&sandbox, options).failure(125, cause);
    }
    sandbox.run(&["--mount", "empty:/data"]).output(&["true"]).failure(125, "needs --oci");
}

fn start_registry(sandbox: &Sandbox) -> (Running, u16) {
    let (port, folder) = (free_port(), text(sandbox.path("")));
    let settings = format!(
        "{{version: 0.1, storage: {{filesystem: {{rootdirectory: '{folder}/registry'}}}}, http: {{addr: '127.0.0.1:{port}'}},
          auth: {{htpasswd: {{realm: test, path: '{folder}/htpasswd'}}}}}}"
    );
    fs::write(sandbox.path("registry.yml"), settings).unwrap();
    fs::write(sandbox.path("htpasswd"), HTPASSWD).unwrap();
    let mut command = Command::new(root().join("target/tools/debian/docker-registry"));
    let mut registry = Running::start(command.arg("serve").arg(sandbox.path("registry.yml")));
    registry.expect_stderr("listening on");
    (registry, port)
}

/// Passes a port on. It counts the bytes that come back, and cuts each connection after `most`.
fn start_relay(to: u16, most: u64) -> (u16, Arc<AtomicU64>) {
    let (listener, count) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicU64::new(0)));
    let (port, total) = (listener.local_addr().unwrap().port(), count.clone());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (Ok(server), total) = (TcpStream::connect(("127.0.0.1", to)), total.clone()) else {
                continue;
            };
            let (from, into) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || {
                (io::copy(&mut &from, &mut &into), into.shutdown(Shutdown::Both))
            });
            thread::spawn(move || {
                let (mut answers, mut buffer) = (server.take(most), [0; 65536]);
                while let Ok(size @ 1..) = answers.read(&mut buffer) {
                    total.fetch_add(size as u64, Ordering::Relaxed);
                    let _ = io::Write::write_all(&mut &client, &buffer[..size]);
                }
                client.shutdown(Shutdown::Both)
            });
        }
    });
    (port, count)
}

#[test]
fn a_registry_is_asked_once_with_dockers_credentials_and_a_cut_download_goes_on() {
    let sandbox = with_images(Sandbox::new());
    let (registry, direct) = start_registry(&sandbox);
    let push = |from: &str, to: &str| {
        let options = "--dest-tls-verify=false --dest-creds user:secret --digestfile digest";
        bash(
            &sandbox.dir(),
            &format!("{SKOPEO} {options} {from} docker://127.0.0.1:{direct}/{to}"),
        )
        .success();
        fs::read_to_string(sandbox.dir().join("digest")).unwrap()
    };
    push("oci:layout:base", "team/app:1");
    let digest = push("--format v2s2 oci:layout:app", "team/app:2");
    let (port, bytes) = start_relay(direct, 700_000);
    let pull = |image: &str, when| {
        prepare(&sandbox, &[&format!("127.0.0.1:{port}/team/{image}"), "--pull", when])
    };

    pull("app:1", "missing").failure(125, "docker login 127.0.0.1:");
    fs::create_dir(sandbox.path("docker")).unwrap();
    let save = |text: &str| fs::write(sandbox.path("docker/config.json"), text).unwrap();
    save("{auths");
    pull("app:1", "missing").failure(125, "cannot use the credentials");
    save(&format!("\u{feff}{{\"auths\": {{\"127.0.0.1:{port}\": {{\"auth\": \"{AUTH}\"}}}}}}\r\n"));
    pull("absent", "missing").failure(125, "answered");
    pull("app:1", "missing").failure(0, "pulling layer 1 of 1");
    let second = pull(&format!("app@{digest}"), "missing");
    second.failure(0, "trying again");
    assert!(
        second.stderr.contains("pulling layer 2") && !second.stderr.contains("layer 1"),
        "{second}"
    );
    let stored = bash(&sandbox.path("registry"), "find . -name data -exec cat {} + | wc -c");
    let stored: u64 = stored.success().trim().parse().unwrap();
    assert!(
        (stored..stored + 100_000).contains(&bytes.load(Ordering::Relaxed)),
        "{bytes:?} for {stored}"
    );

    let layers = || bash(&sandbox.path("cache/nsgx/images-1"), "cat references/*").stdout;
    let before = layers();
    push("oci:layout:app", "team/app:1");
    pull("app:1", "missing").success();
    assert_eq!(layers(), before);
    pull("app:1", "always").success();
    assert_ne!(layers(), before);

    // The registry does not check what it serves.
    let damage = "rm -r cache/nsgx/images-1/layers; printf x | dd bs=1 seek=5000 conv=notrunc \
        of=\"$(find registry -name data -size +2M)\"";
    pull("app:2", "missing").success();
    drop(registry);
    pull("app:2", "missing").success();
    bash(&sandbox.path(""), damage).success();
    let (_registry, direct) = start_registry(&sandbox);
    save(&format!("{{\"auths\": {{\"localhost:{direct}\": {{\"auth\": \"{AUTH}\"}}}}}}"));
    prepare(&sandbox, &[&format!("localhost:{direct}/team/app:2")]).failure(125, "has the digest");
    assert_eq!(cached(&sandbox, "layers"), 1);
}
