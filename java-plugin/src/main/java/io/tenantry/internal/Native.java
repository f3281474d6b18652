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

  public static native void nodeCheckOwnLeaf(long node);

  static native Credential nodeCredential(long node);

  public static native void nodeHealth(long node);

  public static native void nodeReportEnforcement(long node, boolean enforcing);

  public static native void nodeReportEnforced(long node, long cursor);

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
  public static native byte[] sign(long node, byte[] body, int kind, String destination);

  public static native byte[][] signBatch(long node, byte[][] bodies, String destination);

  public static native Verified verify(
      long node, byte[] body, byte[] signature, String destination, long maxAge);

  public static native long signerOf(
      long node, byte[] digest, byte[] signature, String destination);

  /** The name that a signature binds under plain names. */
  public static native String signedName(String identity, String destination);

  /** Always throws: a body of one kind bears the signature for another kind. */
  public static native void refuseBodyKind(String signed, String found);

  public static native long recipientsNew();

  public static native void recipientsAdd(long recipients, String recipient, long signer);

  public static native byte[] seal(
      long node, byte[] body, int kind, String destination, long recipients);

  public static native Opened unseal(long node, byte[] sealed, String destination, long maxAge);

  public static native String ticket(long node, String holder, String[] groups, long seconds);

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

  static native Settings settingsNew(String[] names, String[] values);

  static native Names names();

  static native PropertyRule propertyRule(String name);

  static native Property[] quarantineProperties(
      String destination, String claimedTenant, String bridge, String reason);

  static native long policyNew(long settings, long node);

  static native Principal admit(long policy, byte[][] chain);

  static native Principal admitAsserted(long policy, String user, String password);

  public static native boolean isTicket(String text);

  static native Principal admitTicket(long policy, String ticket, boolean listenerTakesTickets);

  static native Principal admitLocal();

  static native boolean quotaBinds(long who, int quota);

  static native void recheck(long policy, long who);

  static native long renewalsStart(long node);

  static native long renewsFrom(long who);

  static native Principal renewed(long policy, long renewals, long who);

  static native String scopeClientId(long who, String id);

  static native Verdict decide(long policy, long who, int action, String destination);

  static native Verdict decideTemporary(
      long policy, long who, int action, String name, boolean own, long creator);

  static native Verdict decideOperation(long policy, long who, int operation, String what);

  static native Verdict decideImport(long policy, long who, String destination, String stamp);

  static native RelayedStamp relayedStamp(long policy, long who, String name, String claimedTenant);

  static native Verdict decideCopy(long policy, String from, String to, int kind, String what);

  static native String virtualTopicQueues(String topic);

  static native String[] narrowDemand(long policy, long who, String destination);

  static native boolean maySeeClient(long policy, long who, long client);

  static native boolean maySeeDestination(
      long policy, long who, boolean topic, String name, boolean message);

  static native boolean hasPlainNames(long policy, long who);

  static native Resolution resolve(long policy, long who, String given);

  static native String resolveSelector(long policy, long who, String given, String selector);

  static native String present(long policy, long who, String stored);

  static native String fenceReplyTo(long policy, long who, String stored);

  public static native boolean takesAsStored(String given, String stored);

  static native String owner(long policy, String name);

  static native String stamp(long policy, long who, String name);

  static native boolean skipsQueue(long who, String pattern, String queue);

  static native String deadLetterQueue(long policy, String name);

  static native String temporaryDeadLetterQueue(long policy, String tenant);

  static native String handBackQueue(long policy, String name);

  public static native String linkNamePrefix();

  public static native long standInSeconds();

  public static native long maxStandIns();

  /** Null unless the name is a well-formed link name. */
  public static native String linkNameTenant(String name);

  /** The name at the creator's broker, or null unless the name is a well-formed link name. */
  public static native String linkNameLocal(String name);

  static native String nameAcross(long policy, long bridge, String name, long creator);

  static native boolean maySeeTemporary(long policy, long who, long creator);

  static native long policyCursor(long policy);

  static native Limits limits(long policy, String tenant);

  static native Purge[] purges(long policy, String tenant);

  static native String holderOf(long who);

  /** The holder of a durable subscription of which only the broker-wide client id is known. */
  public static native String holderOfClientId(String id);

  /** Null for a bridge or a local client. */
  public static native String holderTenant(String holder);

  public static native boolean holderIsBridge(String holder);

  static native DurableVerdict decideDurable(long policy, String holder, String topic);

  static native long grantsNew();

  static native boolean grantReply(
      long policy,
      long grants,
      long from,
      String sender,
      String request,
      String replyTo,
      long creator);

  static native Verdict mayReply(long policy, long grants, long who, String destination);

  static native void grantsForget(long grants, String temporary);

  static native void grantsExpire(long grants);

  /** Null for an ordinary topic. */
  public static native InspectionRequest inspectionRequest(String topic);

  static native Verdict decideList(long policy, long who, String queue);

  static native Verdict decidePurge(long policy, long who, String queue);

  static native Verdict decideReplay(long policy, long who, String queue, String to);

  static native Verdict decideConnections(long policy, long who, long other);

  public static native String queueRow(String name, long messages, long bytes, long consumers);

  public static native String connectionRow(
      String identity, String address, String clientId, long subscriptions);

  public static native String movedRow(long messages, long left, String reason);

  public static native long auditOpen(String path);

  /** Returns false if the event was only counted. All but the kind and the identity may be null. */
  public static native boolean auditRecord(
      long audit,
      String kind,
      byte[] leaf,
      String identity,
      String remote,
      String action,
      String destination,
      String reason);

  public static native void auditFlush(long audit);
}
