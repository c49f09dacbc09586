//! `capture`, `recover` and `verify`, against Velero's command line and plain tools.

use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::lab::proxy::{Fault, Proxy};
use crate::lab::shop::{definition, vrg};
use crate::lab::{Lab, S3, eventually, name, text};
use crate::race::{CURL, Lap, Race, noise, stepback, timed};
use crate::relay;
use crate::ways::{self, Request, Way};

async fn velero(lab: &Lab, words: &str) -> Lap {
    let lap = timed(&format!("velero -n {} {words} --wait", lab.velero)).await;
    assert!(lap.output.contains("status: Completed"), "{}", lap.output);
    lap.without_memory()
}

async fn backup_of(lab: &Lab) -> String {
    lab.in_velero("backups").await.iter().map(name).rfind(|name| name.contains("-shop-all-")).unwrap().to_owned()
}

pub async fn small() {
    let lab = &Lab::with_shop("small").await;
    let types = ["configmaps", "secrets", "services", "serviceaccounts"];
    let groups = types.map(|of| format!("{{name: {of}, includedResources: [{of}]}}"));
    let document = &vrg(&format!("captureOrder: [{}]", groups.join(", ")));
    let in_turn = async |round| {
        let mut time = Default::default();
        for of in types {
            time += velero(
                lab,
                &format!(
                    "backup create peer-{0}-{of}-{round} --include-namespaces {0} --include-resources {of}",
                    lab.namespace
                ),
            )
            .await
            .time;
        }
        Lap::of(time)
    };
    Race::new("`capture`, four small groups")
        .with("stepback", async |_| stepback(lab, "capture", document).await)
        .with("`velero backup create --wait`, in turn", in_turn)
        .run()
        .await;

    ways::admit_argo(lab).await;
    let as_one_step = async |round| {
        Way::Argo
            .run(Request { lab, operation: "capture", document, id: format!("argo-{round}"), is_dry_run: false })
            .await
    };
    let step_by_step = async |round| {
        let step = |of| {
            let words = format!(
                "backup create step-{0}-{of}-{round} --include-namespaces {0} --include-resources {of} --wait",
                lab.namespace
            );
            let container = json!({"image": "lab.local/velero:1.18", "command": ["/velero"], "args": Vec::from_iter(words.split(' '))});
            [json!({"name": of, "inline": {"container": container}})]
        };
        let spec = json!({"serviceAccountName": "velero", "entrypoint": "all", "templates": [{"name": "all", "steps": types.map(step)}]});
        ways::workflow(&lab.at(&lab.velero), spec).await
    };
    Race::new("The same in Argo Workflows")
        .with("stepback, as one step", as_one_step)
        .with("A step for each group", step_by_step)
        .run()
        .await;

    let forget = async || {
        for backup in lab.in_velero("backups").await {
            lab.at(&lab.velero).delete("backups", name(&backup)).await;
        }
    };
    let first_write = async |round| {
        let (copy, proxy) = (lab.at(&format!("{}-first-{round}", lab.namespace)), Proxy::to_api().await);
        tokio::join!(forget(), copy.create_namespace());
        let (path, (sender, written)) = (format!("/{}/configmaps", copy.namespace), std::sync::mpsc::channel());
        proxy.once(Fault::None, move |call| call.is("POST", &path) && sender.send(Instant::now()).is_ok());
        let (run, start) = (lab.run("recover", document).option("into-namespace", &copy.namespace), Instant::now());
        run.through(&proxy).cli().await.succeeded();
        Lap::of(written.recv().unwrap() - start)
    };
    let sync = async |_| {
        let (start, ()) = (Instant::now(), forget().await);
        eventually("Velero's sync", async || lab.in_velero("backups").await.pop()).await;
        Lap::of(start.elapsed())
    };
    Race::new("`recover` of a set that Velero does not know")
        .with("stepback, until it writes the first object", first_write)
        .with("Velero's sync, until it has found a Backup", sync)
        .run()
        .await;

    let whole = async |round| {
        forget().await;
        let lap =
            stepback(lab, &format!("recover --request-id r --into-namespace {}-{round}", lab.namespace), document)
                .await;
        assert_eq!(lab.at(&format!("{}-{round}", lab.namespace)).colour().await, "red");
        lap
    };
    Race::new("The same, from start to end").with("stepback", whole).run().await;

    let (copy, proxy) = (format!("{}-0", lab.namespace), Proxy::to_api().await);
    lab.run("recover", document).id("r").option("into-namespace", &copy).through(&proxy).cli().await.already_done();
    Race::new(format!("That request again, in {} API calls", proxy.calls().len()))
        .with("stepback", async |_| {
            stepback(lab, &format!("recover --request-id r --into-namespace {copy}"), document).await
        })
        .run()
        .await;
}

/// ConfigMaps, Secrets and custom objects of 2 KiB.
struct Mixed {
    group: String,
    count: usize,
}

impl Mixed {
    fn types(&self) -> [String; 3] {
        ["configmaps".into(), "secrets".into(), format!("{}s", self.kind().to_lowercase())]
    }

    fn kind(&self) -> String {
        format!("Thing{}", self.count)
    }

    fn object(&self, number: usize) -> Value {
        let (version, kind) = [
            ("v1".into(), "ConfigMap".into()),
            ("v1".into(), "Secret".into()),
            (format!("{}/v1alpha1", self.group), self.kind()),
        ][number % 3]
            .clone();
        let metadata = json!({"name": format!("object-{number}"), "labels": {"part": (number % 100).to_string()}});
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, "data": {"it": BASE64_STANDARD.encode(noise(1536))}})
    }

    async fn create(&self, lab: &Lab) -> Lap {
        let apis = futures::future::join_all(self.types().iter().map(|of| lab.api(of))).await;
        let objects: Vec<_> =
            (0..self.count).map(|number| serde_json::from_value(self.object(number)).unwrap()).collect();
        let (start, create) = (Instant::now(), async |(number, object): (usize, _)| {
            _ = apis[number % 3].create(&Default::default(), object).await.unwrap()
        });
        stream::iter(objects.iter().enumerate()).for_each_concurrent(16, create).await;
        Lap::of(start.elapsed())
    }

    async fn assert_whole(&self, lab: &Lab) {
        let mut found = 0;
        for of in self.types() {
            stepback::k8s::list_pages(&lab.api(&of).await, "part", false, |_| found += 1).await.unwrap();
        }
        assert_eq!(found, self.count);
    }
}

pub async fn many(count: usize) {
    let mut lab = Lab::new("many").await;
    let mixed = &Mixed { group: format!("{}.example.com", lab.namespace), count };
    lab.apply(&definition(&mixed.kind(), &mixed.group)).await;
    lab.own_velero(None, S3).await;
    let (lab, types) = (&lab, &mixed.types().join(","));
    mixed.create(lab).await;
    let document = &vrg(&format!("captureOrder: [{{name: all, includedResources: [{types}]}}]"));
    Race::new(format!("`capture`, {count} objects"))
        .with("stepback", async |_| stepback(lab, "capture", document).await)
        .with("`velero backup create --wait`", async |round| {
            velero(
                lab,
                &format!(
                    "backup create peer-{round} --include-namespaces {} --include-resources {types}",
                    lab.namespace
                ),
            )
            .await
        })
        .run()
        .await;

    let backup = &backup_of(lab).await;
    let empty = async |who: &str, round: usize| {
        let copy = lab.at(&format!("{}-{who}-{round}", lab.namespace));
        copy.create_namespace().await;
        copy
    };
    let ours = async |copy: Lab| {
        let lap = stepback(lab, &format!("recover --into-namespace {}", copy.namespace), document).await;
        mixed.assert_whole(&copy).await;
        lap
    };
    let veleros = async |copy: Lab, is_lifted: bool| {
        set_rate_limit(lab, is_lifted).await;
        let lap = velero(
            lab,
            &format!("restore create --from-backup {backup} --namespace-mappings {}:{}", lab.namespace, copy.namespace),
        )
        .await;
        mixed.assert_whole(&copy).await;
        lap
    };
    let race = Race::new(format!("`recover`, {count} objects"))
        .with("stepback", async |round| ours(empty("ours", round).await).await)
        .with("Plain creates, 16 at a time", async |round| mixed.create(&empty("plain", round).await).await);
    // As installed, Velero would take a quarter of an hour for more.
    let has_velero = count <= 5_000;
    let race =
        race.with("Velero with its rate limit lifted", async |round| veleros(empty("lifted", round).await, true).await);
    let race = match has_velero {
        true => race.with("Velero as installed", async |round| veleros(empty("installed", round).await, false).await),
        false => race,
    };
    race.run().await;

    let damaged = async || {
        let (copy, part) =
            (lab.at(&format!("{}-ours-0", lab.namespace)), kube::api::ListParams::default().labels("part=7"));
        for of in mixed.types() {
            copy.api(&of).await.delete_collection(&Default::default(), &part).await.unwrap();
        }
        copy
    };
    let race =
        Race::new(format!("`recover`, 1% of {count} missing")).with("stepback", async |_| ours(damaged().await).await);
    if has_velero { race.with("Velero as installed", async |_| veleros(damaged().await, false).await) } else { race }
        .run()
        .await;
    lab.at(&lab.velero).delete("deployments", "velero").await;
}

async fn set_rate_limit(lab: &Lab, is_lifted: bool) {
    let lifted = if is_lifted { ", \"--client-qps=5000\", \"--client-burst=5000\"" } else { "" };
    let patch = format!(
        r#"[{{"op": "replace", "path": "/spec/template/spec/containers/0/args", "value": ["server", "--uploader-type=kopia"{lifted}]}}]"#
    );
    let kubectl = format!("kubectl -n {}", lab.velero);
    timed(&format!(
        "{kubectl} patch deployment velero --type json -p '{patch}'; {kubectl} rollout status deployment/velero"
    ))
    .await;
    crate::lab::eventually("the old Velero to go", async || {
        (lab.at(&lab.velero).list("pods").await.len() == 1).then_some(())
    })
    .await;
}

/// Velero stores each object twice, so half a gigabyte of Secrets will do.
pub async fn gigabyte() {
    let lab = &Lab::new("verify").await;
    let secrets = lab.api("secrets").await;
    for number in 0..670 {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": format!("s{number}")}, "data": {"it": BASE64_STANDARD.encode(noise(740_000))}});
        secrets.create(&Default::default(), &serde_json::from_value(secret).unwrap()).await.unwrap();
    }
    let document = &vrg("captureOrder: [{name: all, includedResources: [secrets]}]");
    stepback(lab, "capture", document).await;
    let backup = &backup_of(lab).await;
    for (place, endpoint) in [("", S3), (", distant S3", &relay::start().await)] {
        let ours = async |_| {
            let binary = env!("CARGO_BIN_EXE_stepback");
            let lap = timed(&format!(
                "AWS_ENDPOINT_URL={endpoint} {binary} verify --repository s3://velero/lab -n {} --output json",
                lab.namespace
            ))
            .await;
            assert!(
                lap.report()["bytes"].as_u64() > Some(950_000_000) && text(&lap.report()["outcome"]) == "Succeeded"
            );
            lap
        };
        let pipeline = async |_| {
            let lap = timed(&format!(
                "{CURL} {endpoint}/velero/lab/backups/{backup}/{backup}.tar.gz | tee >(sha256sum >&2) | tar -tz"
            ))
            .await;
            assert!(lap.output.lines().count() > 1340);
            lap
        };
        Race::new(format!("`verify`, 1 GB{place}"))
            .with("stepback", ours)
            .with("`curl`, `sha256sum` and `tar -tz`", pipeline)
            .run()
            .await;
    }
}
