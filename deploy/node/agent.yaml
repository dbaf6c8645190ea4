apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nsgx-node
  namespace: nsgx-system
spec:
  selector:
    matchLabels: {app: nsgx-node}
  template:
    metadata:
      labels: {app: nsgx-node}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9439"
    spec:
      serviceAccountName: nsgx-node
      priorityClassName: system-node-critical
      nodeSelector:
        feature.node.kubernetes.io/nsgx: "true"
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: nsgx-node:0.1.0
          args: [agent, "--listen=[::]:9439"]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: 9439}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            # Only so does it see the node's cgroups, and may it give the driver limits.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
