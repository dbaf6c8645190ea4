# An enclave that is larger than the node's whole EPC, beside the signer.
apiVersion: v1
kind: Pod
metadata:
  name: hog
spec:
  terminationGracePeriodSeconds: 1
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {app: signer}
  containers:
    - name: hog
      image: intel/sgx-sdk-demo:0.36.0
      command: [/checks, --page, "36"]
      resources:
        limits:
          sgx.intel.com/epc: 4Mi
