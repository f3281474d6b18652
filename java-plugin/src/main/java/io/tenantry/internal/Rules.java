package io.tenantry.internal;

import io.tenantry.Action;
import java.security.cert.X509Certificate;
import java.util.concurrent.atomic.LongAdder;
import java.util.function.LongFunction;

/**
 * The core's tenant policy, under the node's current bundle. A destination is {@code queue://x} or
 * the like.
 */
public final class Rules implements AutoCloseable {
  /** What a client may want from a broker, apart from a destination. */
  public enum Operation {
    ACT_AS_BROKER,
    USE_FOREIGN_ID,
    XA,
    SCHEDULE_REPEATS
  }

  /** Why the broker copies a message to another destination. */
  public enum CopyKind {
    VIRTUAL_TOPIC,
    FORWARD
  }

  private interface Question<T> {
    T ask(long policy, long who);
  }

  private final Handle policy;

  /** Null for a broker that keeps an existing PKI. */
  private final Handle renewals;

  private final Handle grants = new Handle(Native.grantsNew());
  private final LongAdder questions = new LongAdder();

  /** The node is null for a broker that keeps an existing PKI. */
  public Rules(Settings settings, Handle node) {
    policy =
        new Handle(
            settings.handle.call(
                read ->
                    node == null
                        ? Native.policyNew(read, 0)
                        : node.call(own -> Native.policyNew(read, own))));
    renewals = node == null ? null : new Handle(node.call(Native::renewalsStart));
  }

  public Principal admit(X509Certificate[] chain) {
    return policy.call(rules -> Native.admit(rules, Tls.encode(chain)));
  }

  public Principal admitAsserted(String user, String password) {
    return policy.call(rules -> Native.admitAsserted(rules, user, password));
  }

  public Principal admitTicket(String ticket, boolean listenerTakesTickets) {
    return policy.call(rules -> Native.admitTicket(rules, ticket, listenerTakesTickets));
  }

  /**
   * Notes that a client is connected, and returns it with its newer certificate once the region has
   * named one. Until then it returns null.
   */
  public Principal renewed(Principal who) {
    return renewals == null
        ? null
        : policy.call(
            rules -> renewals.call(all -> who.handle.call(me -> Native.renewed(rules, all, me))));
  }

  /** Throws if the connection must be closed. */
  public void recheck(Principal who) {
    policy.run(rules -> who.handle.run(me -> Native.recheck(rules, me)));
  }

  public Verdict decide(Principal who, Action action, String destination) {
    return ask(who, (rules, me) -> Native.decide(rules, me, action.ordinal(), destination));
  }

  /** The creator is null if it is unknown. */
  public Verdict decideTemporary(
      Principal who, Action action, String name, boolean own, Principal creator) {
    int wanted = action.ordinal();
    return ask(
        who,
        (rules, me) ->
            withNumberOf(
                creator, other -> Native.decideTemporary(rules, me, wanted, name, own, other)));
  }

  public Verdict decide(Principal who, Operation operation, String what) {
    return ask(who, (rules, me) -> Native.decideOperation(rules, me, operation.ordinal(), what));
  }

  public Verdict decideImport(Principal bridge, String destination, String stamp) {
    return ask(bridge, (rules, me) -> Native.decideImport(rules, me, destination, stamp));
  }

  public RelayedStamp relayedStamp(Principal bridge, String name, String claimedTenant) {
    return ask(bridge, (rules, me) -> Native.relayedStamp(rules, me, name, claimedTenant));
  }

  /** Decides a copy between two bare names. The verdict's line names {@code what} alone. */
  public Verdict decideCopy(String from, String to, CopyKind kind, String what) {
    return ask(rules -> Native.decideCopy(rules, from, to, kind.ordinal(), what));
  }

  /** The pattern of the queues that a topic feeds, or null if it is no virtual topic. */
  public String virtualTopicQueues(String topic) {
    return ask(rules -> Native.virtualTopicQueues(topic));
  }

  public PropertyRule propertyRule(String name) {
    return ask(rules -> Native.propertyRule(name));
  }

  /** The properties that a quarantined message gains. */
  public Property[] quarantineProperties(
      String destination, String claimedTenant, Principal bridge, String reason) {
    return ask(
        rules -> Native.quarantineProperties(destination, claimedTenant, bridge.identity, reason));
  }

  public String[] narrowDemand(Principal bridge, String destination) {
    return ask(bridge, (rules, me) -> Native.narrowDemand(rules, me, destination));
  }

  public boolean maySee(Principal who, Principal client) {
    return ask(
        who, (rules, me) -> client.handle.call(other -> Native.maySeeClient(rules, me, other)));
  }

  /** Whether {@code who} may hear of a destination, or of a message on it. */
  public boolean maySee(Principal who, boolean topic, String name, boolean message) {
    return ask(who, (rules, me) -> Native.maySeeDestination(rules, me, topic, name, message));
  }

  public String stamp(Principal sender, String name) {
    return ask(sender, (rules, me) -> Native.stamp(rules, me, name));
  }

  public boolean hasPlainNames(Principal who) {
    return ask(who, Native::hasPlainNames);
  }

  public Resolution resolve(Principal who, String given) {
    return ask(who, (rules, me) -> Native.resolve(rules, me, given));
  }

  /** The selector that the broker keeps for a subscription to {@code given}. */
  public String resolveSelector(Principal who, String given, String selector) {
    return ask(who, (rules, me) -> Native.resolveSelector(rules, me, given, selector));
  }

  /** The bare name that a subscription with plain names is shown. */
  public String present(Principal who, String stored) {
    return ask(who, (rules, me) -> Native.present(rules, me, stored));
  }

  /** The bare name of a reply-to, changed if it would pass for one of the client's plain names. */
  public String fenceReplyTo(Principal who, String stored) {
    return ask(who, (rules, me) -> Native.fenceReplyTo(rules, me, stored));
  }

  /** The tenant that owns a name, or null. */
  public String owner(String name) {
    return ask(rules -> Native.owner(rules, name));
  }

  /** Whether a subscription leaves out a queue that it matches. Both are bare names. */
  public boolean skipsQueue(Principal who, String pattern, String queue) {
    return ask(who, (rules, me) -> Native.skipsQueue(me, pattern, queue));
  }

  /** The queue for a name's dead letters, or null if no tenant owns it. */
  public String deadLetterQueue(String name) {
    return ask(rules -> Native.deadLetterQueue(rules, name));
  }

  /** Whether a queue is one that holds a tenant's dead letters. */
  public boolean isDeadLetterQueue(String name) {
    return name.equals(deadLetterQueue(name));
  }

  /** The queue for the dead letters of a tenant's temporary destinations, or null. */
  public String temporaryDeadLetterQueue(String tenant) {
    return ask(rules -> Native.temporaryDeadLetterQueue(rules, tenant));
  }

  /** The queue for a message that a peer refused to take from this name, or null. */
  public String handBackQueue(String name) {
    return ask(rules -> Native.handBackQueue(rules, name));
  }

  /**
   * The link name under which a bridge may know a temporary destination, or null. The creator is
   * null if it is unknown.
   */
  public String nameAcross(Principal bridge, String name, Principal creator) {
    return ask(
        bridge,
        (rules, me) -> withNumberOf(creator, other -> Native.nameAcross(rules, me, name, other)));
  }

  public boolean maySeeTemporaryOf(Principal who, Principal creator) {
    return ask(
        who, (rules, me) -> creator.handle.call(other -> Native.maySeeTemporary(rules, me, other)));
  }

  /**
   * How far the broker has followed its region's tenant policies. It is 0 until it has all of them,
   * if there are any.
   */
  public long policyCursor() {
    return policy.call(Native::policyCursor);
  }

  public Limits limits(String tenant) {
    return ask(rules -> Native.limits(rules, tenant));
  }

  /** The latest purge of one tenant, if it has any, or of each if the tenant is null. */
  public Purge[] purges(String tenant) {
    return policy.call(rules -> Native.purges(rules, tenant));
  }

  public DurableVerdict decideDurable(String holder, String topic) {
    return ask(rules -> Native.decideDurable(rules, holder, topic));
  }

  /**
   * Lets the readers of a shared destination answer a guest's request, and says whether it was one.
   * The creator is that of a temporary reply-to, or null.
   */
  public boolean grantReply(
      Principal from, String sender, String request, String replyTo, Principal creator) {
    return ask(
        from,
        (rules, me) ->
            grants.call(
                all ->
                    withNumberOf(
                        creator,
                        other ->
                            Native.grantReply(rules, all, me, sender, request, replyTo, other))));
  }

  /**
   * Decides whether a send that is otherwise denied answers a guest. The verdict holds for one
   * message.
   */
  public Verdict mayReply(Principal who, String destination) {
    return ask(
        who, (rules, me) -> grants.call(all -> Native.mayReply(rules, all, me, destination)));
  }

  public void forgetGrantsFor(String temporary) {
    grants.run(all -> Native.grantsForget(all, temporary));
  }

  public void expireGrants() {
    grants.run(Native::grantsExpire);
  }

  public Verdict decideList(Principal who, String queue) {
    return ask(who, (rules, me) -> Native.decideList(rules, me, queue));
  }

  public Verdict decidePurge(Principal who, String queue) {
    return ask(who, (rules, me) -> Native.decidePurge(rules, me, queue));
  }

  /** With a null destination, decides whether the client may replay that queue at all. */
  public Verdict decideReplay(Principal who, String queue, String destination) {
    return ask(who, (rules, me) -> Native.decideReplay(rules, me, queue, destination));
  }

  /** Decides whether a client sees another's connection, or with null whether it may ask at all. */
  public Verdict decideConnections(Principal who, Principal other) {
    return ask(
        who, (rules, me) -> withNumberOf(other, it -> Native.decideConnections(rules, me, it)));
  }

  /** The native library takes the number 0 for no principal. */
  private static <T> T withNumberOf(Principal principal, LongFunction<T> call) {
    return principal == null ? call.apply(0) : principal.handle.call(call);
  }

  /** How many questions about operations and messages have crossed JNI. */
  public long questions() {
    return questions.sum();
  }

  private <T> T ask(Principal who, Question<T> question) {
    return ask(rules -> who.handle.call(me -> question.ask(rules, me)));
  }

  private <T> T ask(LongFunction<T> question) {
    questions.increment();
    return policy.call(question);
  }

  @Override
  public void close() {
    policy.close();
    grants.close();
    if (renewals != null) {
      renewals.close();
    }
  }
}
