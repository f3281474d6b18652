package io.tenantry;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import io.tenantry.internal.Handle;
import io.tenantry.internal.Native;
import io.tenantry.internal.Opened;
import io.tenantry.internal.Tls;
import io.tenantry.internal.Verified;
import java.nio.file.Path;
import java.security.cert.X509Certificate;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import javax.net.ssl.SSLContext;

/**
 * An identity directory, kept fresh by a thread of its own until {@link #close}.
 *
 * <p>Any thread may call any method. A refusal is a {@link TenantryException}, and a use after
 * {@code close} is an {@link IllegalStateException}.
 */
public final class Node implements AutoCloseable {
  private final Handle handle;

  private Node(Handle handle) {
    this.handle = handle;
  }

  /**
   * Enrols a directory with a join token. The agent is null if the token fixes the name. A retry is
   * safe.
   */
  public static Identity enroll(Path dir, String token, String agent) {
    return new Identity(Native.enroll(dir.toString(), token, agent));
  }

  /** Makes a key in a directory, and returns a PEM request for a {@link RegionCa} to answer. */
  public static String request(Path dir) {
    return Native.request(dir.toString());
  }

  /**
   * Installs a {@link RegionCa}'s answer, which must come by a trusted channel. With a null
   * certificate only the bundle changes.
   */
  public static Identity install(Path dir, String certificate, String bundle) {
    return new Identity(Native.install(dir.toString(), certificate, bundle));
  }

  /** Opens an enrolled directory. It needs no network. */
  public static Node open(Path dir) {
    return open(dir, Map.of());
  }

  /**
   * Opens a directory with the options {@code token_file}, {@code agent} and {@code refresh}, and
   * any of a broker's settings.
   */
  public static Node open(Path dir, Map<String, String> options) {
    return new Node(Handle.node(dir.toString(), options));
  }

  /** Who this node is. */
  public Identity identity() {
    return new Identity(handle.call(Native::nodeIdentity));
  }

  /**
   * Throws if the leaf is expired or revoked, the region is unreachable, or the directory is
   * damaged.
   */
  public void checkHealth() {
    handle.run(Native::nodeHealth);
  }

  /** Fetches the bundle now, and renews the leaf if that is due. */
  public void refresh() {
    handle.run(Native::nodeRefresh);
  }

  /** Renews the leaf now. */
  public void renew() {
    handle.run(node -> Native.nodeRenew(node, false));
  }

  /** Renews the leaf now, with a new key. The old one is kept for unsealing. */
  public void rekey() {
    handle.run(node -> Native.nodeRenew(node, true));
  }

  /** A context that presents the current leaf, and accepts the brokers of this node's region. */
  public SSLContext sslContext() {
    return sslContext(identity().region());
  }

  /**
   * A context that presents the current leaf, and accepts the brokers of one region. As a server it
   * accepts any trusted client.
   */
  public SSLContext sslContext(String brokerRegion) {
    Native.checkRegion(brokerRegion);
    return Tls.context(handle, brokerRegion, this::verifyChain);
  }

  /** Judges a chain, leaf first: its issuer, that issuer's scope, revocation and time. */
  public Identity verifyChain(X509Certificate... chain) {
    return new Identity(handle.call(node -> Native.verifyChain(node, Tls.encode(chain))));
  }

  /**
   * Returns if a broker with this node's settings would allow it. A destination is {@code
   * /topic/x}, {@code queue://x} or a queue's bare name.
   */
  public void authorize(X509Certificate leaf, Action action, String destination) {
    byte[][] chain = Tls.encode(new X509Certificate[] {leaf});
    handle.run(node -> Native.authorize(node, chain, action.ordinal(), destination));
  }

  /** Signs a body for a destination. */
  public String sign(byte[] body, String destination) {
    return sign(body, BodyKind.BYTES, destination);
  }

  /** Signs a body and its kind, which a verifier reads from {@link Signer#bodyKind}. */
  public String sign(byte[] body, BodyKind kind, String destination) {
    return new String(
        handle.call(node -> Native.sign(node, body, kind.ordinal(), destination)), ISO_8859_1);
  }

  /** Signs many bodies with one signature. Each result verifies alone. */
  public List<String> signBatch(List<byte[]> bodies, String destination) {
    List<String> signatures = new ArrayList<>(bodies.size());
    for (byte[] signature :
        handle.call(node -> Native.signBatch(node, bodies.toArray(new byte[0][]), destination))) {
      signatures.add(new String(signature, ISO_8859_1));
    }
    return signatures;
  }

  /** Verifies a single or batch signature. It does not detect a replay. */
  public Signer verify(byte[] body, String signature, String destination) {
    return verify(body, signature, destination, -1);
  }

  /** Verifies a signature that is at most {@code maxAge} old. */
  public Signer verify(byte[] body, String signature, String destination, Duration maxAge) {
    return verify(body, signature, destination, Math.max(0, maxAge.getSeconds()));
  }

  private Signer verify(byte[] body, String signature, String destination, long maxAge) {
    byte[] encoded = signature.getBytes(UTF_8);
    Verified verified =
        handle.call(node -> Native.verify(node, body, encoded, destination, maxAge));
    // Few signers are ever sealed to, so none holds a native object until then.
    return new Signer(
        verified.claims,
        () ->
            new Handle(
                handle.call(node -> Native.signerOf(node, verified.digest, encoded, destination))));
  }

  /** Encrypts a body to each recipient, and signs the result. */
  public byte[] seal(byte[] body, String destination, Recipient... recipients) {
    return seal(body, BodyKind.BYTES, destination, recipients);
  }

  /** Seals a body and signs its kind, which a recipient reads from {@link Signer#bodyKind}. */
  public byte[] seal(byte[] body, BodyKind kind, String destination, Recipient... recipients) {
    try (Handle list = new Handle(Native.recipientsNew())) {
      for (Recipient recipient : recipients) {
        list.run(recipient.addTo);
      }
      return handle.call(
          node -> list.call(to -> Native.seal(node, body, kind.ordinal(), destination, to)));
    }
  }

  /**
   * Verifies a sealed message, and opens it with this node's current key, a retired one, or that of
   * one of its groups.
   */
  public Unsealed unseal(byte[] sealed, String destination) {
    return unseal(sealed, destination, -1);
  }

  /** Opens a sealed message that is at most {@code maxAge} old. */
  public Unsealed unseal(byte[] sealed, String destination, Duration maxAge) {
    return unseal(sealed, destination, Math.max(0, maxAge.getSeconds()));
  }

  private Unsealed unseal(byte[] sealed, String destination, long maxAge) {
    Opened opened = handle.call(node -> Native.unseal(node, sealed, destination, maxAge));
    Handle signer = opened.signer;
    return new Unsealed(opened.body, new Signer(opened.claims, () -> signer));
  }

  /**
   * A password for a client that has no certificate. It holds for at most an hour, and no longer
   * than this node's leaf. With a null holder the name is random, and with no groups the ticket has
   * this node's rights.
   */
  public String ticket(String holder, Duration lifetime, String... groups) {
    return handle.call(node -> Native.ticket(node, holder, groups, lifetime.getSeconds()));
  }

  /**
   * A credential for the one BlazingMQ broker that calls itself {@code audience}. Make a new one
   * for each use.
   */
  public String login(String audience) {
    return handle.call(node -> Native.login(node, audience));
  }

  /** Stops refreshing. Calls in progress finish, and closing twice is harmless. */
  @Override
  public void close() {
    handle.close();
  }
}
