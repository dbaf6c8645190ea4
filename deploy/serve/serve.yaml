apiVersion: apps/v1
kind: Deployment
metadata:
  name: nsgx-serve
spec:
  replicas: 2
  selector:
    matchLabels: {app: nsgx-serve}
  template:
    metadata:
      labels: {app: nsgx-serve}
    spec:
      automountServiceAccountToken: false
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: feature.node.kubernetes.io/nsgx, operator: DoesNotExist}
                  - {key: kubernetes.io/arch, operator: In, values: [amd64]}
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: nsgx-serve:0.1.0
          args:
            - --issuer=$(ISSUER)
            - --listen=[::]:8439
            - --policies=/etc/nsgx/policies
            - --keys=/etc/nsgx/keys/keys.json
            - --tls-cert=/etc/nsgx/tls/tls.crt
            - --tls-key=/etc/nsgx/tls/tls.key
            - --fetch
            - --cache=/var/cache/nsgx
          env:
            - name: ISSUER
              valueFrom:
                configMapKeyRef: {name: nsgx-serve, key: issuer}
          ports:
            - {name: https, containerPort: 8439}
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: policies, mountPath: /etc/nsgx/policies, readOnly: true}
            - {name: keys, mountPath: /etc/nsgx/keys, readOnly: true}
            - {name: tls, mountPath: /etc/nsgx/tls, readOnly: true}
            - {name: cache, mountPath: /var/cache/nsgx}
      volumes:
        - name: policies
          configMap: {name: nsgx-serve-policies}
        - name: keys
          secret: {secretName: nsgx-serve-keys, defaultMode: 288}
        - name: tls
          secret: {secretName: nsgx-serve-tls, defaultMode: 288}
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: nsgx-serve
spec:
  selector: {app: nsgx-serve}
  ports:
    - {name: https, port: 443, targetPort: https}
