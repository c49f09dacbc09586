//! S3 as it really is: two servers, all that a storage location or a repository can say, and transfers that go wrong.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use crate::lab::etcd::{Etcd, Pki, ops};
use crate::lab::proxy::{Call, Fault, Proxy};
use crate::lab::run::Run;
use crate::lab::shop::{SHOP, vrg};
use crate::lab::store::Store;
use crate::lab::{Lab, NODE, S3, name, s3_client, sh, text};

const ODD_PREFIX: &str = "a b+c/ü&=%41/";

fn capture(lab: &Lab) -> Run {
    lab.run("capture", &vrg("{keepSets: 1, captureOrder: {name: all, includedResources: [cm, services]}}"))
}

/// Two captures, of which one expires, and a recovery that we and Velero both write to.
async fn assert_sets_work(lab: &Lab) {
    capture(lab).cli().await.succeeded();
    let set = capture(lab).cli().await.succeeded().json["set"].take();
    assert_eq!(capture(lab).to("verify").cli().await.succeeded().json["set"], set);
    assert_eq!(capture(lab).to("list").cli().await.succeeded().json["sets"].as_array().unwrap().len(), 1);
    tokio::join!(lab.remove("configmaps", "settings"), lab.remove("services", "web"));
    assert_eq!(capture(lab).to("recover").cli().await.succeeded().json["accounting"][0]["created"], 2);
    assert_eq!(lab.colour().await, "red");
}

/// Two snapshots of two parts each, of which one expires, and a restore.
async fn assert_snapshots_work(etcd: &Etcd, repository: Value) {
    etcd.lab.patch("secrets", "backups", json!({"stringData": repository})).await;
    for number in 0..9 {
        etcd.put(&number.to_string(), &"x".repeat(1_000_000)).await;
        etcd.put(&number.to_string(), "").await;
    }
    let snapshot = etcd
        .lab
        .run("etcd-snapshot", &ops("nightly", "type: Snapshot, snapshot: {repository: {name: backups}, keep: 1}"));
    snapshot.job().await.succeeded();
    snapshot.job().await.succeeded();
    let good = etcd.keys_of(0).await;
    etcd.damage().await;
    etcd.restore("back", "").job().await.succeeded();
    assert!(etcd.keys_of(0).await == good);
}

#[tokio::test]
async fn everything_works_on_seaweedfs_under_an_odd_prefix() {
    let (store, mut etcd) = tokio::join!(Store::seaweed(), Etcd::start("seaweed", "guide", 1));
    etcd.lab.apply(SHOP).await;
    etcd.lab
        .own_location(json!({"config": {"s3Url": store.url}, "objectStorage": {"prefix": format!("/{ODD_PREFIX}")}}))
        .await;
    assert_sets_work(&etcd.lab).await;
    assert_snapshots_work(&etcd, json!({"AWS_ENDPOINT_URL": store.url, "url": format!("s3://etcd/{ODD_PREFIX}")}))
        .await;

    let there = Lab { s3: s3_client(&store.url), ..etcd.lab.clone() };
    assert_eq!(
        there.keys("etcd", ODD_PREFIX).await.len(),
        5,
        "a snapshot and the saved data, a file for each, and the restore's note"
    );
    assert_paging_and_pinning(&there, &store.url).await;
    etcd.lab.finish().await;
}

/// The newest snapshot is on the second page of the listing, and an object is read in one version or not at all.
async fn assert_paging_and_pinning(lab: &Lab, endpoint: &str) {
    let publish = async |number: i64| {
        let time = k8s_openapi::jiff::Timestamp::from_second(number).unwrap();
        let file = json!({
            "format": 1, "name": format!("{number}.db"), "requestId": "", "time": time, "revision": number, "etcdVersion": "",
            "size": 0, "sha256": "", "origin": "", "restoredFrom": [],
        });
        let key = format!("{0}-paged/{0}/{number:04}.db.stepback.json", lab.namespace);
        lab.upload("etcd", &key, file.to_string().into()).await;
    };
    stream::iter(0..1010).for_each_concurrent(16, publish).await;
    let list =
        lab.run("list", "").on_bucket(endpoint, &format!("s3://etcd/{}-paged", lab.namespace)).cli().await.succeeded();
    assert_eq!(
        (list.json["snapshots"].as_array().unwrap().len(), &list.json["snapshots"][0]["name"]),
        (1010, &json!(format!("{}/1009.db", lab.namespace)))
    );

    let proxy = Proxy::to(endpoint).await;
    let url = format!("s3://etcd/{}-pinned", lab.namespace);
    lab.patch(
        "secrets",
        "backups",
        json!({"stringData": {"AWS_ENDPOINT_URL": proxy.url, "url": url, "s3ForcePathStyle": ""}}),
    )
    .await;
    let (etcd, key) =
        (Etcd::planned(lab, 1), |report: &Value| format!("{}-pinned/{}", lab.namespace, text(&report["snapshot"])));
    let key = key(&etcd.snapshot().cli().await.succeeded().json);
    let preview = etcd.restore("preview", "").option("dry-run", "true");
    let is_second_range = |call: &Call| call.header("range").starts_with("bytes=2097152-");
    proxy.once(Fault::Half { breaks: true }, is_second_range);
    preview.cli().await.planned();
    assert_eq!(proxy.calls().iter().filter(|call| is_second_range(call)).count(), 2);

    proxy.once(Fault::Pause, is_second_range);
    let (process, _) = (preview.spawn(), proxy.await_held().await);
    lab.upload("etcd", &key, vec![1; lab.download("etcd", &key).await.len()]).await;
    proxy.resume();
    process.finish().await.refused("StoreRejected").says("has been replaced");
}

#[tokio::test]
async fn r14_a_store_that_wants_virtual_hosts_and_md5_and_no_other_checksum() {
    let (proxy, mut etcd) = tokio::join!(Proxy::to_s3(), Etcd::start("picky", "guide", 1));
    let refuse = |message| {
        Fault::Answer(
            400,
            ("server", "picky"),
            format!("<Error><Code>InvalidRequest</Code><Message>{message}</Message></Error>"),
        )
    };
    proxy.rule(move |call| {
        let has_checksum =
            call.headers.keys().any(|name| name.as_str().contains("checksum") || name == "x-amz-trailer");
        match call {
            _ if !call.header("host").contains(".s3.test:") => refuse("use a virtual host"),
            _ if !call.is_stepbacks() => Fault::None,
            _ if has_checksum || !call.header("content-encoding").is_empty() => refuse("not implemented"),
            _ if call.method == "PUT" && call.header("content-md5").is_empty() => refuse("Content-MD5 is required"),
            _ => Fault::None,
        }
    });
    let url = proxy.url.replace(NODE, "s3.test");
    etcd.lab.apply(SHOP).await;
    etcd.lab
        .own_location(json!({"config": {"s3Url": url, "s3ForcePathStyle": "false", "checksumAlgorithm": ""}}))
        .await;
    // Only pods can resolve the name.
    capture(&etcd.lab).job().await.succeeded();
    capture(&etcd.lab).to("verify").job().await.succeeded();
    let prefix = format!("s3://etcd/{}/{ODD_PREFIX}", etcd.lab.namespace);
    assert_snapshots_work(&etcd, json!({"AWS_ENDPOINT_URL": url, "s3ForcePathStyle": "False\n", "url": prefix})).await;
    assert_paging_and_pinning(&etcd.lab, S3).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn r14_a_file_that_the_store_has_kept_the_framing_of_fails_the_capture() {
    let (proxy, mut lab) = tokio::join!(Proxy::to_s3(), Lab::with_shop("framing"));
    lab.own_location(json!({"config": {"s3Url": proxy.url}})).await;
    for ending in [".tar.gz", "-logs.gz"] {
        proxy.once(Fault::Pause, |call| call.is_stepbacks() && call.query.contains("backups"));
        let (process, _) = (capture(&lab).spawn(), proxy.await_held().await);
        let backup = name(lab.in_velero("backups").await.last().unwrap()).to_owned();
        let key = format!("{}/backups/{backup}/{backup}{ending}", lab.prefix);
        let bytes = lab.download("velero", &key).await;
        let framed =
            [format!("{:x}\r\n", bytes.len()).as_bytes(), &bytes, b"\r\n0\r\nx-amz-checksum-crc32:AAAAAA==\r\n\r\n"]
                .concat();
        lab.upload("velero", &key, framed).await;
        proxy.resume();
        process.finish().await.failed("SetDamaged").says(&format!("{ending} cannot be unpacked"));
    }
    assert_eq!(lab.manifests().await, [""; 0]);
    lab.finish().await;
}

#[tokio::test]
async fn a_locations_ca_region_profile_encryption_tags_and_checksum_are_honoured() {
    let pki = Pki::new("unused").await;
    let (store, mut etcd) = tokio::join!(Store::strict_minio(&pki), Etcd::start("settings", "guide", 1));
    let (namespace, ca) = (etcd.lab.namespace.clone(), &pki.0["ca.crt"]);
    let profiles = "[default]\r\naws_access_key_id=no\r\naws_secret_access_key=no\r\n[backups]\r\n  aws_access_key_id = lab-access\r\n  aws_secret_access_key = lab-secret\r\n";
    let data = json!({"ca": ca, "cloud": profiles, "key": "hunter2".repeat(5)[..32]});
    let velero = etcd.lab.at("velero");
    velero
        .apply_json(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": namespace}, "stringData": data}))
        .await;
    let head_of = async |bucket: &str, ending: &str| {
        let curl = "curl -sSk --aws-sigv4 aws:amz:eu-lab-1:s3 --user lab-access:lab-secret -H x-amz-content-sha256:UNSIGNED-PAYLOAD";
        let find = format!("{curl} '{0}/{bucket}?list-type=2' | grep -oP '(?<=<Key>)[^<]*{ending}(?=<)'", store.url);
        let head = format!("{curl} -I -H x-amz-checksum-mode:ENABLED {}/{bucket}/$({find} | tail -n 1)", store.url);
        sh(Command::new("bash").args(["-c", &head])).await.to_lowercase()
    };
    etcd.lab.apply(SHOP).await;

    let mut location = json!({
        "config": {"s3Url": store.url, "region": "eu-lab-1", "profile": "backups", "kmsKeyId": "lab-key", "tagging": "team=data&tier=1", "checksumAlgorithm": "SHA256"},
        "credential": {"name": namespace, "key": "cloud"},
        "objectStorage": {"caCert": BASE64_STANDARD.encode(ca), "prefix": "a"},
    });
    etcd.lab.own_location(location.clone()).await;
    capture(&etcd.lab).cli().await.succeeded();
    let head = head_of("velero", "/shop/[^<]*json").await;
    assert!(
        ["encryption: aws:kms", "lab-key", "tagging-count: 2", "checksum-sha256"].iter().all(|it| head.contains(it)),
        "{head}"
    );

    location["config"]["kmsKeyId"] = "".into();
    location["config"]["customerKeyEncryptionSecret"] = format!("{namespace}/key").into();
    location["objectStorage"] = json!({"caCertRef": {"name": namespace, "key": "ca"}, "prefix": "b"});
    etcd.lab.own_location(location).await;
    assert_sets_work(&etcd.lab).await;
    assert!(head_of("velero", "/shop/[^<]*json").await.contains(" 400"), "it cannot be read without the key");

    // With no region: the bucket tells it.
    assert_snapshots_work(
        &etcd,
        json!({"AWS_ENDPOINT_URL": store.url, "ca.crt": ca, "serverSideEncryption": "AES256"}),
    )
    .await;
    assert!(head_of("etcd", "db").await.contains("encryption: aes256"));
    velero.delete("secrets", &namespace).await;
    etcd.lab.finish().await;
}

#[tokio::test]
async fn a_read_only_location_is_only_read_and_what_cannot_be_honoured_is_refused() {
    let (proxy, mut lab) = tokio::join!(Proxy::to_s3(), Lab::with_shop("read-only"));
    lab.own_location(json!({})).await;
    capture(&lab).cli().await.succeeded();
    lab.own_location(json!({"accessMode": "ReadOnly", "config": {"s3Url": proxy.url}})).await;
    capture(&lab).cli().await.refused("LocationUnusable").says("ReadOnly");
    tokio::join!(lab.remove("configmaps", "settings"), lab.remove("services", "web"));
    assert_eq!(capture(&lab).to("recover").cli().await.succeeded().json["accounting"][0]["created"], 2);
    assert!(!proxy.calls().iter().any(|call| call.is_stepbacks() && call.is_write()));

    // Its credentials may only read, too.
    proxy.rule(|call| if call.is_write() { Fault::Reject(403) } else { Fault::None });
    tokio::join!(lab.remove("configmaps", "settings"), lab.remove("services", "web"));
    let recover = capture(&lab).to("recover").id("read-only");
    recover.cli().await.failed("RestoreFailed").says("must be able to write to restores/");
    recover.cli().await.succeeded();
    assert_eq!((lab.colour().await, lab.names("services").await), (json!("red"), vec!["web".into()]));

    let refusals = [
        (json!({"provider": "gcp"}), "the provider gcp, not S3"),
        (json!({"provider": "velero.io/azure"}), "the provider velero.io/azure, not S3"),
        (json!({"config": {"credentialsFile": "/credentials/other"}}), "Mount it at the same path"),
        (json!({"config": {"customerKeyEncryptionSecret": "cloud-credentials/none"}}), "32 bytes"),
    ];
    for (changes, cause) in refusals {
        lab.own_location(changes).await;
        capture(&lab).cli().await.refused("LocationUnusable").says(cause);
    }
    lab.finish().await;
}

/// Answers one request on the loopback address, and gives that request.
async fn mock(answer: String) -> (String, tokio::task::JoinHandle<String>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serve = async move {
        let ((mut stream, _), mut request) = (listener.accept().await.unwrap(), Vec::new());
        while !String::from_utf8_lossy(&request).contains("the-pods-token")
            && stream.read_buf(&mut request).await.unwrap() > 0
        {}
        let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", answer.len());
        stream.write_all((head + &answer).as_bytes()).await.unwrap();
        String::from_utf8(request).unwrap()
    };
    (url, tokio::spawn(serve))
}

#[tokio::test]
async fn web_identity_pod_identity_and_a_profile_get_their_keys() {
    let (lab, files) = (Lab::new("identity").await, tempfile::tempdir().unwrap());
    let file = |name: &str, text: &str| {
        std::fs::write(files.path().join(name), text).unwrap();
        files.path().join(name).to_str().unwrap().to_owned()
    };
    let (token, role) = (file("token", "the-pods-token"), "arn:aws:iam::111122223333:role/backups");
    let list = lab.run("list", "").env("AWS_ENDPOINT_URL", S3).option("repository", "s3://etcd/none");
    list.cli().await.refused("StoreRejected").says("an AWS identity");

    // The mocks hand out real temporary keys, which MinIO takes only with their session token.
    let assume = [
        "-fsS",
        "--aws-sigv4",
        "aws:amz:us-east-1:sts",
        "--user",
        "lab-access:lab-secret",
        "-d",
        "Action=AssumeRole&Version=2011-06-15",
        S3,
    ];
    let assumed = sh(Command::new("curl").args(assume)).await;
    let web = list.clone().env("AWS_REGION", "us-east-1");
    let profile = file("config", &format!("[profile oadp]\nrole_arn = {role}\nweb_identity_token_file = {token}\n"));
    for run in [
        web.clone().env("AWS_ROLE_ARN", role).env("AWS_WEB_IDENTITY_TOKEN_FILE", &token),
        web.clone().env("AWS_CONFIG_FILE", &profile).env("AWS_PROFILE", "oadp"),
    ] {
        let (url, request) = mock(assumed.replace("AssumeRoleRe", "AssumeRoleWithWebIdentityRe")).await;
        run.env("AWS_ENDPOINT_URL_STS", &url).cli().await.succeeded();
        assert!(request.await.unwrap().contains("Action=AssumeRoleWithWebIdentity"));
    }

    let field = |name: &str| assumed.split_once(&format!("<{name}>")).unwrap().1.split_once('<').unwrap().0;
    let keys = json!({"AccessKeyId": field("AccessKeyId"), "SecretAccessKey": field("SecretAccessKey"), "Token": field("SessionToken"), "Expiration": field("Expiration")});
    let (url, request) = mock(keys.to_string()).await;
    list.env("AWS_CONTAINER_CREDENTIALS_FULL_URI", &url)
        .env("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &token)
        .cli()
        .await
        .succeeded();
    assert!(request.await.unwrap().contains("authorization: the-pods-token"));
    lab.finish().await;
}
