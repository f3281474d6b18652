package shop;

import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.camel.CamelContext;
import org.apache.camel.builder.RouteBuilder;
import org.apache.camel.component.jms.JmsComponent;
import org.apache.camel.impl.DefaultCamelContext;
import org.messaginghub.pooled.jms.JmsPoolConnectionFactory;

/** A Camel route that makes a shipment of each invoice, and tells the label printers. */
public final class Shipping extends RouteBuilder {
  @Override
  public void configure() {
    from("jms:queue:invoices")
        .process(it -> System.out.println("got invoices " + it.getIn().getBody(String.class)))
        .to("jms:queue:shipments")
        .to("jms:topic:printers.labels");
  }

  /** The one argument is the broker's URL. */
  public static void main(String[] arguments) throws Exception {
    JmsPoolConnectionFactory pool = new JmsPoolConnectionFactory();
    pool.setConnectionFactory(new ActiveMQConnectionFactory(arguments[0]));
    CamelContext camel = new DefaultCamelContext();
    camel.addComponent("jms", JmsComponent.jmsComponentTransacted(pool));
    camel.addRoutes(new Shipping());
    camel.start();
    System.out.println("ready");
    Thread.currentThread().join();
  }
}
