apiVersion: v1
kind: Namespace
metadata: {name: my-app, labels: {team: shop}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings, namespace: my-app}
data: {greeting: hello}
---
apiVersion: v1
kind: Secret
metadata: {name: password, namespace: my-app}
stringData: {password: only-for-the-demo}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: my-app}
spec: {selector: {app: web}, ports: [{port: 80}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: my-app}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: lab.local/pause:1
          envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: password}}]
