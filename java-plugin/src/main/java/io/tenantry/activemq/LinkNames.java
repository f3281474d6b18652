package io.tenantry.activemq;

import io.tenantry.internal.Names;
import io.tenantry.internal.Native;
import java.util.Collections;
import java.util.Map;
import java.util.WeakHashMap;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.DestinationInfo;
import org.apache.activemq.command.Message;
import org.apache.activemq.command.MessageDispatch;

/**
 * Translates between a temporary destination's name on this broker and its link name, which also
 * names its creator. Bridges and uplinks see link names only.
 */
final class LinkNames {
  private static final String PREFIX = Native.linkNamePrefix();

  private final Guard guard;

  /**
   * The link name for each advisory that is on its way to a bridge. That of a removal is dispatched
   * when the creator's connection may have gone.
   */
  private final Map<DestinationInfo, ActiveMQDestination> announced =
      Collections.synchronizedMap(new WeakHashMap<>());

  LinkNames(Guard guard) {
    this.guard = guard;
  }

  /** Whether a destination is a single temporary one with the prefix of link names. */
  static boolean isLinkName(ActiveMQDestination destination) {
    return destination.isTemporary()
        && !destination.isComposite()
        && destination.getPhysicalName().startsWith(PREFIX);
  }

  /** The tenant of a link name, or null for any other destination. */
  static String tenantOf(ActiveMQDestination destination) {
    return isLinkName(destination) ? Native.linkNameTenant(destination.getPhysicalName()) : null;
  }

  /** A temporary destination as a bridge may know it, or null if it may not. */
  private ActiveMQDestination across(Client bridge, ActiveMQDestination temporary) {
    Client creator = guard.creatorOf(temporary);
    String name =
        temporary.isComposite()
            ? null
            : guard.rules.nameAcross(
                bridge.who, temporary.getPhysicalName(), creator == null ? null : creator.who);
    return name == null ? null : temporary.createDestination(name);
  }

  /** The temporary destination of this broker that a bridge means by a link name, or null. */
  ActiveMQDestination homeOf(Client bridge, ActiveMQDestination linkName) {
    String local = Native.linkNameLocal(linkName.getPhysicalName());
    ActiveMQDestination home = local == null ? null : linkName.createDestination(local);
    return home != null && guard.standIns.exists(home) && linkName.equals(across(bridge, home))
        ? home
        : null;
  }

  /** Whether a bridge is told that a temporary destination has been made or removed. */
  boolean announces(Client bridge, DestinationInfo info) {
    ActiveMQDestination temporary = info.getDestination();
    // A stand-in has no path until it has a link to send its messages over.
    boolean isDeadEnd = isLinkName(temporary) && info.getBrokerPath() == null;
    ActiveMQDestination name = isDeadEnd ? null : across(bridge, temporary);
    if (name != null) {
      announced.put(info, name);
    }
    return name != null;
  }

  /** Puts link names into a message or an advisory that is about to go to a bridge. */
  void leaving(Client bridge, MessageDispatch dispatch) {
    Message copy = dispatch.getMessage().copy();
    if (copy.getDataStructure() instanceof DestinationInfo) {
      DestinationInfo info = (DestinationInfo) copy.getDataStructure();
      ActiveMQDestination name = announced.get(info);
      name = name == null ? across(bridge, info.getDestination()) : name;
      if (name == null || isLinkName(info.getDestination())) {
        return;
      }
      copy.setDataStructure(
          new DestinationInfo(info.getConnectionId(), info.getOperationType(), name));
    } else {
      ActiveMQDestination replyTo =
          guard.standIns.exists(copy.getReplyTo()) ? across(bridge, copy.getReplyTo()) : null;
      copy.setReplyTo(replyTo == null ? new ActiveMQQueue(Names.CORE.noReplyQueue) : replyTo);
    }
    dispatch.setMessage(copy);
  }

  /** Whether {@link #leaving} has anything to do for a message. */
  static boolean namesTemporary(Message message) {
    return message.getDataStructure() instanceof DestinationInfo
        ? ((DestinationInfo) message.getDataStructure()).getDestination().isTemporary()
        : message.getReplyTo() != null && message.getReplyTo().isTemporary();
  }
}
