// Judges one case of the table that every interface is held to, in Node or in a browser.
export function judge({ Verifier, VerifyError, inspect }, files) {
  const bytes = (name) => files[name] && Uint8Array.from(files[name]);
  const list = (name) => (files[name] ? [bytes(name)] : []);
  const verifier = new Verifier({
    policy: bytes("policy"),
    trustRoots: list("root"),
    certs: list("certs"),
    crls: list("crl"),
    advisories: list("advisories"),
    at: new Date(1000 * Number(new TextDecoder().decode(bytes("time")))),
  });
  const attempt = (call, otherwise) => {
    try {
      return call();
    } catch (error) {
      if (!(error instanceof VerifyError)) throw error;
      return otherwise(error);
    }
  };
  const [file, nonce] = [bytes("evidence") ?? bytes("report"), bytes("nonce")];
  const verify = () => (files.evidence ? verifier.verify(file, nonce) : verifier.verifySnp(file, nonce));
  const results = [attempt(verify, (error) => error.verdict), attempt(() => inspect(file), () => null)];
  const json = JSON.stringify(results, (_, value) => (typeof value === "bigint" ? `${value}n` : value));
  return json.replace(/"(\d+)n"/g, "$1");
}
