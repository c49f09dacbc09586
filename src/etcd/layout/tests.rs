use serde_json::{Value, json};

use super::*;

const PEERS: &str = "etcd-0=http://etcd-0.etcd:2380,etcd-1=http://etcd-1.etcd:2380,etcd-2=http://etcd-2.etcd:2380";

/// The layout of a fixture, after `change` has edited its StatefulSet.
fn layout(fixture: &str, change: impl Fn(&mut Value)) -> Result<Layout> {
    let (workload, sources) = deployed(fixture, change)?;
    Layout::of(&workload, &sources, &[])
}

fn deployed(fixture: &str, change: impl Fn(&mut Value)) -> Result<(Workload, Sources)> {
    let yaml =
        std::fs::read_to_string(format!("{}/tests/fixtures/etcd/{fixture}.yaml", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut objects = crate::yaml::documents(&yaml.replace("INITIAL_PEERS", PEERS).replace("REPLICAS", "3")).unwrap();
    let mut set = objects.pop().unwrap();
    set["metadata"]["namespace"] = "data".into();
    change(&mut set);
    let config_maps = objects.into_iter().filter(|object| object["kind"] == "ConfigMap");
    let config_maps =
        config_maps.map(|it| (it["metadata"]["name"].as_str().unwrap().into(), serde_json::from_value(it).unwrap()));
    let sources = Sources { config_maps: config_maps.collect(), ..Sources::default() };
    let workload = Workload::new(serde_json::from_value(set).unwrap(), None)?;
    Ok((workload, sources))
}

fn container(set: &mut Value) -> &mut Value {
    &mut set["spec"]["template"]["spec"]["containers"][0]
}

fn with_flags(fixture: &str, flags: &[&str]) -> Result<Layout> {
    layout(fixture, |set| container(set)["args"].as_array_mut().unwrap().extend(flags.iter().map(|flag| json!(flag))))
}

fn with_script(script: &str) -> Result<Layout> {
    layout("operator", |set| {
        (container(set)["command"], container(set)["args"]) = (json!(["/bin/sh", "-ec"]), json!([script]))
    })
}

#[test]
fn each_fixture_gives_its_own_paths_and_names() {
    let described = |fixture| {
        let Layout { members, cluster_state, .. } = layout(fixture, |_| {}).unwrap();
        let Member { claim, sub_path, paths, contact, .. } = &members[2];
        json!([claim, sub_path, paths.data, paths.wal, contact.tls, cluster_state.map(|state| state.config_map)])
    };
    assert_eq!(described("config-map"), json!(["data-etcd-2", null, "data", null, false, "etcd-state"]));
    assert_eq!(described("guide"), json!(["etcd-data-etcd-2", null, "", "wal", false, null]));
    assert_eq!(described("kamaji"), json!(["data-etcd-2", null, "", null, true, null]));
    assert_eq!(described("bitnami"), json!(["data-etcd-2", null, "data", null, false, null]));
    assert_eq!(described("operator"), json!(["etcd-data-etcd-2", "etcd-2", "", null, false, "etcd-state"]));
    assert_eq!(
        layout("guide", |_| {}).unwrap().initial_cluster(1),
        "etcd-0=http://etcd-0.etcd.data.svc.cluster.local:2380"
    );
}

#[test]
fn the_last_flag_wins_in_either_spelling() {
    let layout = with_flags("config-map", &["-data-dir", "/var/lib/etcd/other", "--quota-backend-bytes=7"]).unwrap();
    assert_eq!((layout.members[0].paths.data.to_str(), layout.quota), (Some("other"), 7));
}

#[test]
fn members_are_grown_only_where_they_can_be_told_to_join() {
    let state = |flag| with_flags("config-map", &[flag]).unwrap().cluster_state;
    assert_eq!(state("--initial-cluster-state=new"), None);
    assert_eq!(state("--initial-cluster=$(ETCD_INITIAL_CLUSTER),x=http://x"), None);
    assert_eq!(state("--initial-cluster-state=existing").unwrap().state_key, None);
    assert_eq!(state("--initial-cluster=$(ETCD_INITIAL_CLUSTER)").unwrap().cluster_key, "ETCD_INITIAL_CLUSTER");
}

#[test]
fn every_member_that_is_listed_is_restored_and_every_other_with_a_pvc_is_retired() {
    let one = "etcd-0=http://etcd-0.etcd:2380";
    let by_url = "a=http://etcd-0.etcd.data.svc.cluster.local:2380,b=http://etcd-1.etcd.data.svc.cluster.local:2380";
    // Replicas, the first ordinal, the initial cluster and the PVCs' endings. Then who is restored, and who retired.
    let clusters = [
        (3, 0, PEERS, "0 1 2", "0 1 2", ""),
        (1, 0, PEERS, "0 1 2", "0 1 2", ""),
        (1, 0, PEERS, "", "0 1 2", ""),
        (0, 0, PEERS, "", "0 1 2", ""),
        (1, 0, by_url, "", "0 1", ""),
        (1, 0, one, "0 2 1", "0", "1 2"),
        (1, 0, PEERS, "0 10 4", "0 1 2", "4 10"),
        (5, 0, PEERS, "0 1 2 3 4", "0 1 2 3 4", ""),
        (1, 1, PEERS, "0 1 2", "1 2", "0"),
        (1, 0, one, "0 01 +1 1-0 backup", "0", ""),
    ];
    for (replicas, first, initial, pvcs, restored, retired) in clusters {
        let (workload, sources) = deployed("guide", |set| {
            set["spec"]["replicas"] = replicas.into();
            set["spec"]["ordinals"] = json!({"start": first});
            container(set)["args"].as_array_mut().unwrap().push(format!("--initial-cluster={initial}").into());
        })
        .unwrap();
        let pvcs = pvcs.split_whitespace().map(|ending| format!("etcd-data-etcd-{ending}")).collect_vec();
        let layout = Layout::of(&workload, &sources, &pvcs).unwrap();
        let ordinals = |members: &[Member]| members.iter().map(|it| it.contact.pod.replace("etcd-", "")).join(" ");
        assert_eq!([ordinals(&layout.members), ordinals(&layout.retired)], [restored, retired], "{replicas} {pvcs:?}");
    }
    for fixture in ["bitnami", "config-map", "operator"] {
        assert_eq!(layout(fixture, |set| set["spec"]["replicas"] = 1.into()).unwrap().members.len(), 3, "{fixture}");
    }
}

#[test]
fn a_pvc_that_appears_after_the_plan_calls_for_a_new_plan() {
    let (workload, sources) = deployed("guide", |_| {}).unwrap();
    let planned = Layout::of(&workload, &sources, &[]).unwrap();
    let grown = Layout::of(&workload, &sources, &["etcd-data-etcd-3".into()]).unwrap();
    assert!(!planned.covers(&grown) && grown.covers(&planned));
}

#[test]
fn members_that_run_elsewhere_are_refused_if_they_have_a_quorum_of_their_own() {
    let (workload, sources) = deployed("guide", |_| {}).unwrap();
    let check = |names: [&str; 3]| {
        check_membership(&workload, &sources, &names.map(|name| Peer { name: name.into(), urls: Vec::new() }))
    };
    assert!(check(["etcd-0", "etcd-4", "far-0"]).is_ok());
    assert!(check(["etcd-0", "far-0", "far-1"]).unwrap_err().message.contains("has far-0, far-1, which run elsewhere"));
}

#[test]
fn a_shell_that_only_starts_etcd_is_seen_through() {
    let layout = with_script(
        "exec etcd --name ${HOSTNAME} \\\n --listen-client-urls=\"http://0.0.0.0:2379\" --data-dir $ETCD_DATA_DIR/x\n",
    );
    let member = &layout.unwrap().members[1];
    assert_eq!((&*member.peer.urls[0], member.paths.data.to_str()), ("http://etcd-1.etcd:2380", Some("x")));
}

#[test]
fn what_cannot_be_restored_safely_is_refused_by_name() {
    let by_address = |set: &mut Value| container(set)["env"][8]["value"] = "http://$(MY_POD_IP):2380".into();
    let mounted_at = |fixture, path: &str| {
        let mount = json!({"name": "log", "mountPath": path});
        layout(fixture, |set| container(set)["volumeMounts"].as_array_mut().unwrap().push(mount.clone()))
    };
    let refusals = [
        (mounted_at("guide", "/data/wal"), "its write-ahead log is on the mount at /data/wal"),
        (mounted_at("kamaji", "/var/run/etcd/member/wal"), "apart from its database"),
        (with_flags("guide", &["--initial-cluster=etcd-0=http://a,x=http://x,y=http://y"]), "a second cluster"),
        (with_flags("guide", &["--data-dir=/tmp/etcd"]), "is not on a volume from volumeClaimTemplates"),
        (layout("guide", |set| set["spec"]["volumeClaimTemplates"] = json!([])), "is not on a volume from"),
        (with_flags("guide", &["--wal-dir=/data/../wal"]), "its --wal-dir is not on the volume"),
        (with_flags("guide", &["--name=same"]), "a name and a peer URL of their own"),
        (with_flags("guide", &["--config-file", "/etc/etcd.yaml"]), "configured by a file"),
        (with_flags("guide", &["--force-new-cluster"]), "--force-new-cluster"),
        (with_flags("guide", &["--listen-client-urls=http://127.0.0.1:2379"]), "on no address of its pod"),
        (with_script("dir=$(pick); exec etcd --data-dir=$dir"), "a script works out its --data-dir"),
        (layout("bitnami", by_address), "known only once a pod runs"),
        (layout("bitnami", |set| container(set)["env"][4]["value"] = "yes".into()), "ETCD_DISASTER_RECOVERY"),
    ];
    for (layout, cause) in refusals {
        let refusal = layout.unwrap_err();
        assert!(refusal.message.contains(cause) && refusal.hint.is_some(), "no '{cause}' in: {refusal}");
    }
}
