# The image has ftxsgx-runner, and the app.sgxs and app.sig that configure.sh made.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: signer
spec:
  selector:
    matchLabels: {app: signer}
  template:
    metadata:
      labels: {app: signer}
      annotations:
        sgx.intel.com/quote-provider: aesmd
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532}
      initContainers:
        # The enclave asks 127.0.0.1:7439 for its evidence. Intel's webhook adds this volume too.
        - name: quotes
          image: nsgx-node:0.1.0
          args: [relay]
          restartPolicy: Always
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: aesmd-socket, mountPath: /var/run/aesmd, readOnly: true}
      containers:
        - name: signer
          image: signer:1
          ports:
            - containerPort: 7443
          securityContext: *confined
          resources:
            limits:
              sgx.intel.com/epc: 12Mi
      volumes:
        - name: aesmd-socket
          hostPath: {path: /var/run/aesmd, type: Directory}
