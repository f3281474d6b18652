package io.tenantry.internal;

import java.lang.System.Logger.Level;
import java.util.function.BiConsumer;

/** The native library. A {@code long} is the number of a {@link Handle}. */
public final class Native {
  private static volatile BiConsumer<Boolean, String> logger =
      (warning, line) ->
          System.getLogger("io.tenantry").log(warning ? Level.WARNING : Level.INFO, line);

  static {
    Loader.load();
    forwardLog();
  }

  private Native() {}

  /** Sends the nodes' log lines, each with whether it is a warning, to {@code to}. */
  public static void logTo(BiConsumer<Boolean, String> to) {
    logger = to;
  }

  static void log(boolean warning, String line) {
    logger.accept(warning, line);
  }

  private static native void forwardLog();

  static native void free(long handle);

  public static native String enroll(String dir, String token, String agent);

  public static native long nodeOpen(String dir, String[] names, String[] values);

  public static native String nodeIdentity(long node);

  public static native long nodeGeneration(long node);

  public static native long nodeNotAfter(long node);

  /** The leaf and its PKCS#8 key, as DER. */
  static native byte[][] nodeCredential(long node);

  public static native void nodeHealth(long node);

  public static native void nodeRefresh(long node);

  public static native void nodeRenew(long node, boolean rekey);

  public static native String verifyChain(long node, byte[][] chain);

  /** A null region is the node's own, and {@code *} is any that is trusted. */
  static native void verifyServer(long node, byte[][] chain, String host, String region);

  public static native void authorize(long node, byte[][] chain, int action, String destination);

  public static native String describe(byte[] certificate);

  public static native void checkRegion(String name);

  public static native String qualify(String identity, String name);

  public static native String inbox(String identity);

  /** Signatures cross as UTF-8, and a negative maximum age is the region's. */
  public static native byte[] sign(long node, byte[] body, String destination);

  public static native byte[][] signBatch(long node, byte[][] bodies, String destination);

  /** The body's SHA-256, followed by the text that {@link #signerRead} gives. */
  public static native byte[] verify(
      long node, byte[] body, byte[] signature, String destination, long maxAge);

  public static native long signerOf(
      long node, byte[] digest, byte[] signature, String destination);

  /** The identity, {@code iat} and {@code jti}, with a space between each. */
  public static native String signerRead(long signer);

  public static native long recipientsNew();

  public static native void recipientsAdd(long recipients, String recipient, long signer);

  public static native byte[] seal(long node, byte[] body, String destination, long recipients);

  /** The body, and the number of its signer in eight bytes. */
  public static native byte[][] unseal(long node, byte[] sealed, String destination, long maxAge);

  public static native String login(long node, String audience);

  public static native String request(String dir);

  public static native String install(String dir, String certificate, String bundle);

  /** A null PEM makes a new CA. */
  public static native long caOpen(String region, String pem);

  public static native String caPem(long ca, boolean withKey);

  public static native String caIssue(
      long ca, String request, String identity, String[] hosts, long seconds);

  public static native String caBundle(long ca, String[] revoked);

  public static native boolean resemblesSetting(String name);

  static native long settingsNew(String[] names, String[] values);

  static native String[] settingsRead(long settings);

  static native long policyNew(long settings, long node);

  static native long admit(long policy, byte[][] chain);

  static native long admitAsserted(long policy, String user, String password);

  static native long admitLocal();

  static native String[] principalRead(long who);

  static native void recheck(long policy, long who);

  static native String scopeClientId(long who, String id);

  static native String[] decide(long policy, long who, int action, String destination);

  static native String[] decideTemporary(
      long policy, long who, int action, String name, boolean own, long creator);

  static native String[] decideOperation(long policy, long who, int operation, String what);

  static native String[] decideImport(long policy, long who, String destination, String stamp);

  static native String[] narrowDemand(long policy, long who, String destination);

  static native boolean maySeeClient(long policy, long who, long client);

  static native boolean maySeeDestination(
      long policy, long who, boolean topic, String name, boolean message);

  static native String owner(long policy, String name);

  static native String stamp(long policy, long who, String name);

  static native boolean skipsQueue(long who, String pattern, String queue);

  static native String deadLetterQueue(long policy, String name);

  public static native long auditOpen(String path);

  /** The fields are identity, remote, action, destination and reason; any may be null. */
  public static native boolean auditRecord(long audit, String kind, byte[] leaf, String... fields);

  public static native void auditFlush(long audit);
}
