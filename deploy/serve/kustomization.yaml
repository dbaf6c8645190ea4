# For the relying party's cluster, never for one that this service judges. docs/kubernetes.md says
# what its ConfigMaps and Secrets hold.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - serve.yaml
