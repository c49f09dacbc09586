//! Every write of every operation meets every mishap, and one checker judges what comes of it.
//!
//! `make test` runs a sample that `SWEEP_SEED` picks, and `make sweep` all of it. Writes are found by watching the
//! proxies, so a new step needs no new test.

pub mod checker;
pub mod saboteur;
pub mod scene;

use futures::future::try_join_all;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use self::saboteur::{Mishap, Saboteur};
use self::scene::Scene;
use crate::lab::proxy::{Call, Fault};

/// Of the clusters on which a scene's rollbacks are tried side by side.
const LANES: usize = 3;

fn is_whole() -> bool {
    std::env::var_os("SWEEP_ALL").is_some()
}

/// A number below `limit` that is the same for one seed and name.
fn pick(name: &str, limit: usize) -> usize {
    let seed = std::env::var("SWEEP_SEED").unwrap_or_default();
    usize::from_str_radix(&stepback::names::fingerprint(&[&seed, name]), 16).unwrap() % limit
}

/// One request meets the mishap at each of its writes in turn, and is started again after each.
async fn sweep(name: &str, mishaps: &[Mishap], tamper: fn(&Scene, &Call) -> Option<Fault>) -> Result<(), String> {
    let (reference, scenes) =
        tokio::join!(Scene::undisturbed(name), futures::future::join_all(mishaps.iter().map(|_| Scene::set(name))));
    let verdicts = scenes.iter().zip(mishaps).map(async |(scene, mishap)| {
        let saboteur = Saboteur::at_every_write(scene, *mishap, tamper);
        let report = loop {
            match saboteur.run(&scene.run).await {
                Some(report) => break report,
                None => checker::moment(scene).await.map_err(|why| format!("{why}, {}", saboteur.last_blow()))?,
            }
        };
        checker::end(scene, &report, &reference).await.map_err(|why| format!("{name}, {mishap:?}: {why}"))?;
        assert!(saboteur.blows() >= report.steps().len(), "the proxies have seen too few writes");
        println!("swept: {name}, {mishap:?}: {} cases", saboteur.blows());
        Ok(())
    });
    let verdict = try_join_all(verdicts).await.map(drop);
    // Only a failure that was not asked for is worth looking into.
    if verdict.is_ok() || !std::ptr::fn_addr_eq(tamper, UNTAMPERED) {
        for scene in scenes.into_iter().chain([reference.scene]) {
            scene.finish().await;
        }
    }
    verdict
}

static UNTAMPERED: fn(&Scene, &Call) -> Option<Fault> = |_, _| None;

/// A new restore is killed after each of its writes, and rolled back from there.
async fn roll_back_from_each_write(name: &str) {
    let lane = async |points: Vec<usize>| {
        let mut scene = Scene::set(name).await;
        let before = checker::lasting_state(&scene).await;
        for point in points {
            let restore = scene.another_restore(&format!("at-{point}")).await;
            let saboteur = Saboteur::after_write(&scene, point);
            let has_finished = saboteur.run(&restore).await.is_some();
            scene.s3.heal();
            let checked = async {
                checker::moment(&scene).await?;
                checker::rollback(&scene, &restore, &before).await
            };
            checked.await.unwrap_or_else(|why| panic!("{name}: {why}, {}", saboteur.last_blow()));
            println!("swept: {name}, rolled back from write {point}: 1 cases");
            if has_finished {
                break;
            }
        }
        scene.finish().await;
    };
    let from: usize = std::env::var("SWEEP_FROM").map_or(0, |write| write.parse().unwrap());
    match is_whole() {
        true => drop(
            futures::future::join_all((from..from + LANES).map(|first| lane((first..999).step_by(LANES).collect())))
                .await,
        ),
        false => lane(vec![pick(name, 20), 20 + pick(name, 20), 40 + pick(name, 20)]).await,
    }
}

async fn sweep_scene(name: &str) {
    let all = [Mishap::KillBefore, Mishap::KillAfter, Mishap::LoseAnswer];
    let mishaps = if is_whole() { &all[..] } else { &all[pick(name, all.len())..][..1] };
    sweep(name, mishaps, UNTAMPERED).await.unwrap_or_else(|why| panic!("{why}"));
}

macro_rules! scenes {
    ($($name:ident)*) => {$(
        #[tokio::test]
        async fn $name() {
            sweep_scene(stringify!($name)).await;
        }
    )*};
}

scenes!(capture recover recover_by_velero release_hold snapshot release_volumes delete_set delete_snapshot);

/// On every kind of etcd and source. The sample has one, which is another for each `turn`.
async fn on_targets(operation: &str, turn: usize, test: impl AsyncFn(&str)) {
    let all = ["seeded", "fixed", "kubedb", "kubestash"];
    let targets = if is_whole() { &all[..] } else { &all[(pick("target", all.len()) + turn) % all.len()..][..1] };
    stream::iter(targets).for_each_concurrent(2, async |target| test(&format!("{operation}_{target}")).await).await;
}

#[tokio::test]
async fn restore() {
    on_targets("restore", 0, sweep_scene).await;
}

#[tokio::test]
async fn rollback() {
    on_targets("rollback", 1, sweep_scene).await;
}

#[tokio::test]
async fn rolling_back() {
    on_targets("restore", 2, roll_back_from_each_write).await;
}

/// The proxy takes a guard out by answering for the server.
mod the_checker_fails {
    use super::*;

    async fn verdict(name: &str, tamper: fn(&Scene, &Call) -> Option<Fault>) -> String {
        sweep(name, &[Mishap::KillAfter], tamper).await.unwrap_err()
    }

    #[tokio::test]
    async fn if_old_volumes_are_not_parked() {
        let why = verdict("restore_kubedb", |scene, call| {
            let is_old = scene.old_volumes.iter().any(|volume| call.is("PATCH", volume));
            is_old.then(|| Fault::Rewrite(json!({})))
        });
        assert!(why.await.contains("neither the old data"));
    }

    #[tokio::test]
    async fn if_a_sets_backups_go_before_its_manifest() {
        let why = verdict("capture", |_, call| call.is("DELETE", "/metadata/stepback/").then_some(Fault::Reject(204)));
        let why = why.await;
        assert!(why.contains("is listed, but"), "{why}");
    }

    #[tokio::test]
    async fn if_a_choice_is_not_kept() {
        let why = verdict("snapshot", |_, call| {
            let mut record = call.body.clone();
            let mut choices: Value = serde_json::from_str(record["data"]["choices.json"].as_str()?).unwrap();
            choices["restoredFrom"] = json!([stepback::names::random()]);
            record["data"]["choices.json"] = choices.to_string().into();
            (record["metadata"]["annotations"]["stepback.dev/step"] == "SnapshotPublished")
                .then_some(Fault::Rewrite(record))
        });
        let why = why.await;
        assert!(why.contains("has been made again"), "{why}");
    }
}
