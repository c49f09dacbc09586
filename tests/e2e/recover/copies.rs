//! A copy beside its original, under the real kustomize-controller, whoever writes it.

use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::accounting::tallies;
use crate::gitops::push;
use crate::lab::overlay::Checkout;
use crate::lab::run::Report;
use crate::lab::shop::{definition, vrg};
use crate::lab::{Lab, S3, text};

/// The two Sprockets have the same labels, as have the two Secrets, so no selector of Velero's can part them.
const APPLICATION: &str = "
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: app}
spec:
  {sourceRef: {kind: GitRepository, name: NAMESPACE, namespace: flux-system}, path: app, targetNamespace: NAMESPACE,
   interval: 1h, prune: true}
---
{apiVersion: v1, kind: Namespace, metadata: {name: NAMESPACE, annotations: {argocd.argoproj.io/tracking-id: app}}}
---
apiVersion: v1
kind: Service
metadata: {name: edge, annotations: {external-dns.alpha.kubernetes.io/hostname: shop.example.com}}
spec: {type: LoadBalancer, externalTrafficPolicy: Local, ports: [{port: 80}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: front}
spec: {rules: [{host: shop.example.com}]}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: invoices}
spec:
  schedule: '@yearly'
  jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: a, image: 'lab.local/pause:1'}]}}}}
---
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  schedulerName: none
  containers:
    - name: web
      image: lab.local/pause:1
      ports: [{containerPort: 80, hostPort: 8071}, {containerPort: 81}]
      env: [{name: A, value: a}, {name: DB, value: db.NAMESPACE.svc}, {name: Z, value: z}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: readers}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
subjects: [{kind: ServiceAccount, name: default, namespace: NAMESPACE}, {kind: Group, name: 'system:serviceaccounts:NAMESPACE'}]
---
{apiVersion: v1, kind: Secret, metadata: {name: password}, stringData: {password: hunter2}}
---
{apiVersion: v1, kind: Secret, metadata: {name: url}, stringData: {url: 'postgres://a:hunter2@db.NAMESPACE.svc/a'}}
---
{apiVersion: NAMESPACE.example.com/v1alpha1, kind: Sprocket, metadata: {name: harmless, finalizers: [example.com/absent]}}
---
{apiVersion: NAMESPACE.example.com/v1alpha1, kind: Sprocket, metadata: {name: reaching}, spec: {target: NAMESPACE/web}}
";
const RECORD: &str = "sh.helm.release.v1.shop.v1";

async fn install(lab: &Lab) {
    let checkout = Checkout::new(lab);
    checkout.write("app/settings.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}");
    push(lab, &checkout).await;
    lab.apply(&definition("Sprocket", &format!("{}.example.com", lab.namespace))).await;
    lab.apply(APPLICATION).await;
    // Velero keeps a node port that someone has asked for.
    let port = &lab.get("services", "edge").await["spec"]["ports"][0]["nodePort"];
    lab.apply(&APPLICATION.replace("[{port: 80}]", &format!("[{{port: 80, nodePort: {port}}}]"))).await;

    let manifest =
        format!("---\n{{apiVersion: v1, kind: Service, metadata: {{name: edge, namespace: {}}}}}", lab.namespace);
    let mut packer = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    write!(packer, "{}", json!({"name": "shop", "namespace": lab.namespace, "manifest": manifest})).unwrap();
    let data = json!({"release": BASE64_STANDARD.encode(packer.finish().unwrap())});
    let metadata = json!({"name": RECORD, "labels": {"owner": "helm"}});
    lab.apply_json(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})).await;
    lab.until("configmaps", "settings", Value::is_object).await;
}

fn decoded(value: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(text(value)).unwrap()
}

fn action_on<'a>(report: &'a Report, name: &str) -> &'a str {
    let mut entries = report.json["isolated"].as_array().unwrap().iter();
    text(&entries.find(|entry| text(&entry["object"]).ends_with(&format!("/{name}"))).unwrap()["action"])
}

/// Of what Velero can write. A generation of 1 shows that an object never had another form.
async fn assert_isolated(copy: &Lab) {
    for resource in ["kustomizations", "ingresses"] {
        assert_eq!(copy.names(resource).await, [""; 0]);
    }
    assert_eq!(copy.names(&sprockets(copy)).await, ["harmless"]);
    assert!(copy.get("secrets", "password").await.is_object());
    assert!(!copy.get("namespaces", &copy.namespace).await["metadata"]["annotations"].to_string().contains("argocd"));
    assert!(!copy.get("configmaps", "settings").await["metadata"]["labels"].to_string().contains("fluxcd"));

    let service = copy.get("services", "edge").await;
    assert_eq!(service["spec"]["type"], "ClusterIP");
    assert_eq!(service["metadata"]["annotations"], Value::Null);
    let cron_job = copy.get("cronjobs", "invoices").await;
    assert_eq!((&cron_job["spec"]["suspend"], &cron_job["metadata"]["generation"]), (&json!(true), &json!(1)));
    let container = &copy.get("pods", "web").await["spec"]["containers"][0];
    assert_eq!(container["env"][1]["value"], format!("db.{}.svc", copy.namespace));
    assert_eq!(container["ports"][0], json!({"containerPort": 80, "protocol": "TCP"}));
    let subjects = &copy.get("rolebindings", "readers").await["subjects"];
    assert_eq!(subjects[0]["namespace"], copy.namespace);
    assert_eq!(subjects[1]["name"], format!("system:serviceaccounts:{}", copy.namespace));
}

/// Their group is named after the original namespace, to which a copy's name adds one word.
fn sprockets(copy: &Lab) -> String {
    format!("sprockets.{}.example.com", copy.namespace.rsplit_once('-').unwrap().0)
}

async fn assert_secrets_follow(copy: &Lab) {
    let url = decoded(&copy.get("secrets", "url").await["data"]["url"]);
    assert!(url.ends_with(format!("@db.{}.svc/a", copy.namespace).as_bytes()));
    let packed = BASE64_STANDARD.decode(decoded(&copy.get("secrets", RECORD).await["data"]["release"])).unwrap();
    let mut release = String::new();
    GzDecoder::new(&packed[..]).read_to_string(&mut release).unwrap();
    assert_eq!(release.matches(&copy.namespace).count(), 2, "{release}");
}

#[tokio::test]
async fn a_drill_and_its_deletion_leave_the_original_alone_and_a_second_finds_no_difference() {
    let mut lab = Lab::new("copies").await;
    install(&lab).await;
    lab.own_velero(None, S3).await;
    lab.run("capture", &vrg("keepSets: 1")).cli().await.succeeded();
    let settings = lab.get("configmaps", "settings").await;

    let drill = async |name: &str, writer: &str| {
        let copy = lab.at(&format!("{}-{name}", lab.namespace));
        let gate = "waitFor: [{resource: kustomizations, condition: Ready}]";
        let document = vrg(&format!("restoreWith: {writer}\nrecoverOrder: [{{{gate}}}]"));
        let recover = lab.run("recover", &document).option("into-namespace", &copy.namespace);
        let planned = recover.clone().option("dry-run", "true").cli().await.planned();
        let first = recover.cli().await.succeeded();
        assert_eq!(first.json["isolated"], planned.json["isolated"]);
        assert_eq!(first.json["isolatedCount"], 12);
        assert_eq!(
            ["app", "invoices", RECORD].map(|name| action_on(&first, name)),
            ["leftOut", "suspended", "changed"]
        );
        assert_isolated(&copy).await;
        assert_secrets_follow(&copy).await;

        let [created, _, same, _, left, _] = tallies(&first.json["accounting"])[0];
        let second = recover.id("second").cli().await.succeeded();
        assert_eq!(tallies(&second.json["accounting"]), [[0, 0, created + same, 0, left, 0]]);
        copy.remove("namespaces", &copy.namespace).await;
    };
    // The Job has no permissions in a namespace that did not exist, and Velero must not write two of the Secrets.
    let without_permissions = async {
        let copy = lab.at(&format!("{}-blind", lab.namespace));
        let recover = lab.run("recover", &vrg("keepSets: 1")).option("into-namespace", &copy.namespace);
        let report = recover.job().await.failed("Forbidden").says("/url").says("stepback-recover-target");
        assert_eq!(action_on(&report, RECORD), "leftOut");
        assert_eq!(copy.names("secrets").await, ["password"]);
        assert_isolated(&copy).await;

        assert_eq!(action_on(&recover.cli().await.succeeded(), RECORD), "changed");
        assert_secrets_follow(&copy).await;
    };
    tokio::join!(drill("ours", "Auto"), drill("veleros", "Velero"), without_permissions);

    assert_eq!(lab.get("configmaps", "settings").await["metadata"]["uid"], settings["metadata"]["uid"]);
    lab.patch(
        &format!("sprockets.{}.example.com", lab.namespace),
        "harmless",
        json!({"metadata": {"finalizers": null}}),
    )
    .await;
    lab.remove("kustomizations", "app").await;
    lab.finish().await;
}
