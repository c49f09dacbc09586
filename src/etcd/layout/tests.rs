use serde_json::{Value, json};

use super::*;

const PEERS: &str = "etcd-0=http://etcd-0.etcd:2380,etcd-1=http://etcd-1.etcd:2380,etcd-2=http://etcd-2.etcd:2380";

/// The layout of a fixture, after `change` has edited its StatefulSet.
fn layout(fixture: &str, change: impl Fn(&mut Value)) -> Result<Layout> {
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
    Layout::of(&workload, &sources, &configs(&workload, &sources)?)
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
fn a_cluster_that_is_scaled_to_zero_has_the_size_that_it_lists() {
    assert_eq!(layout("guide", |set| set["spec"]["replicas"] = 0.into()).unwrap().members.len(), 3);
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
    let refusals = [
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
