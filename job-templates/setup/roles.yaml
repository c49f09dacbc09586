# These grant nothing until they are bound. docs/jobs.md gives the reason for each rule, and stepback checks its own
# rights against this file.
---
# In the Job's own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-self
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get]}
---
# Where the records live: Velero's namespace for sets, the database's for etcd.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-records
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, update, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
---
# In Velero's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-location
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [velero.io], resources: [backupstoragelocations], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
---
# In Velero's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-capture
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [velero.io], resources: [backups], verbs: [get, list, watch, create]}
  - {apiGroups: [velero.io], resources: [deletebackuprequests], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
# In the application's namespace. Cluster-wide only if a group includes cluster-scoped resources.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-capture-target
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: ["*"], resources: ["*"], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [ramendr.openshift.io], resources: [recipes], verbs: [get]}
---
# Cluster-wide.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-capture-cluster
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [list]}
  - {apiGroups: [ramendr.openshift.io], resources: [volumereplicationgroups], verbs: [list]}
---
# In Velero's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-recover
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [velero.io], resources: [backups, podvolumebackups], verbs: [get, create]}
  - {apiGroups: [velero.io], resources: [restores, serverstatusrequests], verbs: [get, list, watch, create]}
  - {apiGroups: [velero.io], resources: [podvolumerestores], verbs: [list, patch]}
---
# In the application's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-recover-target
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: ["*"], resources: ["*"], verbs: [get, list, watch, create, patch, update, delete]}
---
# Cluster-wide, because the application's namespace may not exist.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-recover-cluster
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch, patch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get, list]}
---
# In the application's namespace, if a capture has hooks.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-hooks
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [list, patch]}
  - {apiGroups: ["*"], resources: ["*"], verbs: [list, watch]}
---
# In the database's namespace, to find the members and the repository.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-etcd
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [""], resources: [pods, secrets], verbs: [get]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
  - {apiGroups: [apps.k8s.appscode.com], resources: [petsets], verbs: [get]}
  - {apiGroups: [kubedb.com], resources: [etcds], verbs: [get]}
  - {apiGroups: [storage.kubestash.com], resources: [repositories], verbs: [get]}
---
# Cluster-wide.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-etcd-snapshot-cluster
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [velero.io], resources: [backupstoragelocations], verbs: [list]}
---
# In the database's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-etcd-restore
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [pods/exec, pods/attach], verbs: [get, create]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [patch]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch, create, patch, delete]}
---
# In the database's namespace, if it is KubeDB's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-etcd-restore-kubedb
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [apps.k8s.appscode.com], resources: [petsets], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [kubedb.com], resources: [etcds], verbs: [list, watch, patch]}
  - {apiGroups: [kubedb.com], resources: [etcds/status], verbs: [patch]}
  - {apiGroups: [ops.kubedb.com], resources: [etcdopsrequests], verbs: [list]}
  - {apiGroups: [storage.kubestash.com], resources: [snapshots], verbs: [list]}
  - {apiGroups: [core.kubestash.com], resources: [backupconfigurations], verbs: [list, patch]}
  - {apiGroups: [core.kubestash.com], resources: [backupsessions], verbs: [list, watch]}
  - {apiGroups: [core.kubestash.com], resources: [restoresessions], verbs: [get, list, watch, create, delete]}
---
# Cluster-wide.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-etcd-restore-cluster
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, patch]}
  - {apiGroups: [addons.kubestash.com], resources: [addons], verbs: [get]}
  - {apiGroups: [argoproj.io], resources: [applications], verbs: [list]}
  - {apiGroups: [argoproj.io], resources: [applicationsets], verbs: [get]}
  - {apiGroups: [kustomize.toolkit.fluxcd.io], resources: [kustomizations], verbs: [get]}
  - {apiGroups: [helm.toolkit.fluxcd.io], resources: [helmreleases], verbs: [get]}
---
# In the namespace of the Application, Kustomization or HelmRelease that manages the database.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-pause
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [argoproj.io], resources: [applications], verbs: [get, list, watch, patch]}
  - {apiGroups: [kustomize.toolkit.fluxcd.io], resources: [kustomizations], verbs: [get, list, watch, patch]}
  - {apiGroups: [helm.toolkit.fluxcd.io], resources: [helmreleases], verbs: [get, list, watch, patch]}
